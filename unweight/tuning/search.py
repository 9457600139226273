"""Coordinate descent under noise: one knob at a time, until none gains more than the noise."""

import itertools
import math
import statistics
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TypeVar

Knob = TypeVar("Knob", bound=Hashable)
Option = TypeVar("Option")

SCREENING_ROUNDS = 3
CONFIRMING_ROUNDS = 12
STANDARD_ERRORS = 2.5
LEAST_GAIN = 0.003
MOST_SWEEPS = 8  # Noise could otherwise keep two near-equal options taking turns.


def search(
    options: Mapping[Knob, Sequence[Option]],
    cost: Callable[[Mapping[Knob, Option]], float],
    is_allowed: Callable[[Mapping[Knob, Option]], bool] = lambda setting: True,
    report: Callable[[Knob, Option, float], None] = lambda knob, option, gain: None,
) -> dict[Knob, Option]:
    """Start from each knob's first option, and sweep the knobs in their order.

    `cost` is called afresh for every sample. `report` hears of each knob's option after its turn.
    """
    best = {knob: offered[0] for knob, offered in options.items()}
    settled = 0
    for knob in itertools.islice(itertools.cycle(options), MOST_SWEEPS * len(options)):
        rivals = [best | {knob: option} for option in options[knob] if option != best[knob]]
        best, gain = _race(best, [rival for rival in rivals if is_allowed(rival)], cost)
        report(knob, best[knob], gain)
        settled = 1 if gain else settled + 1
        if settled == len(options):
            break
    return best


def _race(
    best: dict[Knob, Option],
    rivals: list[dict[Knob, Option]],
    cost: Callable[[Mapping[Knob, Option]], float],
) -> tuple[dict[Knob, Option], float]:
    """The winner and its gain. The best of many looks better than it is, so it runs again."""
    if not rivals:
        return best, 0
    screened = [statistics.median(g) for g in paired_gains(best, rivals, cost, SCREENING_ROUNDS)]
    hopeful = sorted((i for i, gain in enumerate(screened) if gain > 0), key=lambda i: -screened[i])
    finalists = [rivals[i] for i in hopeful[:2]]
    winner, most = best, 0.0
    for rival, gains in zip(
        finalists, paired_gains(best, finalists, cost, CONFIRMING_ROUNDS), strict=True
    ):
        if statistics.median(gains) > max(most, LEAST_GAIN, noise(gains)):
            winner, most = rival, statistics.median(gains)
    return winner, most


def paired_gains(
    base: Option, rivals: Sequence[Option], cost: Callable[[Option], float], rounds: int
) -> list[list[float]]:
    """For each rival and round, the logarithm of how many times cheaper than `base` it was.

    All run in every round, forwards and backwards by turns, so that drift cancels.
    """
    everyone, gains = [base, *rivals], [list[float]() for _ in rivals]
    for number in range(rounds if rivals else 0):
        order = range(len(everyone))[:: -1 if number % 2 else 1]
        costs = {i: cost(everyone[i]) for i in order}
        for i, samples in enumerate(gains):
            samples.append(math.log(costs[0] / costs[i + 1]))
    return gains


def noise(gains: Sequence[float]) -> float:
    """How far from zero their median could be by chance. A few wild samples do not move it."""
    middle = statistics.median(gains)
    deviation = 1.4826 * statistics.median(abs(gain - middle) for gain in gains)
    return STANDARD_ERRORS * 1.2533 * deviation / math.sqrt(len(gains))
