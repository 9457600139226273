"""Picks tokens: the settings that a user may give, and the step from logits to a token."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

# Dividing by a lower temperature could overflow, so it is taken as 0.
MIN_TEMPERATURE = 1e-4
# Processors that do not care which tokens the scores belong to.
_BY_SCORE_ALONE = (TopKLogitsWarper, TopPLogitsWarper, MinPLogitsWarper)


@dataclass(frozen=True)
class Sampling:
    """The sampling settings that a user may give. One that is None follows the model's config."""

    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    top_k: int | None = None  # 0 and -1 set no limit.
    min_p: float | None = None
    repetition_penalty: float | None = None

    def settings(self, config: Any, prompt_tokens: int) -> dict[str, Any]:
        """The arguments of `generate` that apply these settings over a generation config."""
        given = {"temperature": self.temperature, "top_p": self.top_p, "min_p": self.min_p}
        settings: dict[str, Any] = {name: float(x) for name, x in given.items() if x is not None}
        if self.top_k is not None:
            settings["top_k"] = max(self.top_k, 0)
        temperature = settings.get("temperature", config.temperature)
        if (temperature is not None and temperature < MIN_TEMPERATURE) or self.top_p == 0:
            settings = {"do_sample": False}
        elif settings:
            settings["do_sample"] = True
        if self.repetition_penalty is not None:
            settings["repetition_penalty"] = float(self.repetition_penalty)

        def penalise(ids: Tensor, scores: Tensor) -> Tensor:
            counts = torch.bincount(ids[0, prompt_tokens:], minlength=scores.shape[-1])
            return (
                scores
                - (self.frequency_penalty or 0) * counts
                - (self.presence_penalty or 0) * (counts > 0)
            )

        if self.frequency_penalty or self.presence_penalty:
            settings["logits_processor"] = [penalise]
        return settings


class TokenPicker:
    """Applies transformers' logits processors to each step's logits, and picks the next token.

    Sorting a large vocabulary, or drawing a random number for each of its tokens, takes
    milliseconds. So both are done only for the tokens that top-k has left. That changes which of
    two tied tokens top-p cuts, and what a seed draws, so with `is_seeded` they cover all tokens.
    """

    def __init__(
        self, prompt: Tensor, processors: list[Any], *, samples: bool, is_seeded: bool
    ) -> None:
        self._ids, self._samples, self._narrows = prompt, samples, samples and not is_seeded
        split = len(processors)
        while self._narrows and split and type(processors[split - 1]) in _BY_SCORE_ALONE:
            split -= 1
        self._on_all, self._on_candidates = processors[:split], processors[split:]

    def pick(self, scores: Tensor) -> int:
        """The token for `scores`, of shape (1, vocabulary), which it overwrites."""
        for processor in self._on_all:
            scores = processor(self._ids, scores)
        if self._narrows:
            token = self._draw_among_candidates(scores)
        elif self._samples:
            token = int(torch.multinomial(scores.softmax(-1), 1))
        else:  # NumPy's argmax is vectorised and torch's is not. Both give the first of equals.
            token = int(scores.numpy().argmax() if scores.is_cpu else scores.argmax())
        if self._on_all:
            self._ids = torch.cat([self._ids, self._ids.new_tensor([[token]])], -1)
        return token

    def _draw_among_candidates(self, scores: Tensor) -> int:
        candidates = self._candidates(scores[0])
        few = scores[:, candidates]
        for processor in self._on_candidates:
            few = processor(self._ids, few)
        return int(candidates[torch.multinomial(few.softmax(-1), 1)])

    def _candidates(self, scores: Tensor) -> Tensor:
        """The tokens that top-k will leave if it comes next, or else all that are possible."""
        top_k = next((p.top_k for p in self._on_candidates[:1] if type(p) is TopKLogitsWarper), 0)
        if not 0 < top_k < len(scores):
            return (scores != -torch.inf).nonzero()[:, 0]
        if not scores.is_cpu:
            return (scores >= scores.topk(top_k).values[-1]).nonzero()[:, 0]
        array = scores.numpy()  # NumPy's selection is vectorised and torch's is not.
        return torch.from_numpy(np.flatnonzero(array >= np.partition(array, -top_k)[-top_k]))
