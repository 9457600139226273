"""Turns tokens into text as they arrive, and ends it at a stop text."""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any


class Special(str):
    """The spelling of one special token."""


class TextStream:
    """Writes text as soon as it is certain: whole characters, and nothing of a stop text.

    Each special token is written by itself, as a `Special`.
    """

    def __init__(self, tokenizer: Any, write: Callable[[str], None], stops: Sequence[str]) -> None:
        self._tokenizer, self._write, self._stops = tokenizer, write, stops
        self.has_stopped = False
        self._tokens: list[int] = []  # Those that gave the latest text, and any since.
        self._decoded = 0  # How many of them gave that text.
        self._held: list[str] = []  # The characters and special tokens that may start a stop text.

    def add(self, token: int) -> None:
        self._tokens.append(token)
        if text := self._new_text(is_final=False):
            self._release(text)
        elif not self._decode([token]) and (spelling := self._decode([token], skips_special=False)):
            self._release(Special(spelling))

    def finish(self) -> None:
        if not self.has_stopped:
            self._release(self._new_text(is_final=True), is_final=True)

    def _decode(self, tokens: list[int], skips_special: bool = True) -> str:
        text: str = self._tokenizer.decode(
            tokens, skip_special_tokens=skips_special, clean_up_tokenization_spaces=False
        )
        return text

    def _new_text(self, is_final: bool) -> str:
        # A token's text depends on the one before it, and a character may span several.
        before, after = self._decode(self._tokens[: self._decoded]), self._decode(self._tokens)
        if not is_final and (len(after) <= len(before) or after.endswith("\ufffd")):
            return ""
        del self._tokens[: self._decoded]
        self._decoded = len(self._tokens)
        return after[len(before) :]

    def _release(self, text: str, is_final: bool = False) -> None:
        """Write what is held and then `text`, up to where a stop text starts or still could."""
        if not self._stops:
            return self._write(text) if text else None
        held = self._held
        held += [text] if isinstance(text, Special) else text
        end = len(held)
        for start in reversed(range(len(held))):
            rests = {_rest_of(stop, held[start:]) for stop in self._stops} - {None}
            if "" in rests:
                end, self.has_stopped = start, True
            elif rests and not (is_final or self.has_stopped):
                end = start
        for is_special, run in groupby(held[:end], lambda unit: isinstance(unit, Special)):
            for piece in run if is_special else ["".join(run)]:
                self._write(piece)
        del held[:end]


def _rest_of(stop: str, units: list[str]) -> str | None:
    """What must follow `units` for them to start with `stop`. None if nothing would do.

    A stop text may spell a special token out or pass over it, but never matches a part of one.
    """
    rest = stop
    for unit in units:
        if rest.startswith(unit):
            rest = rest[len(unit) :]
        elif rest == stop or not isinstance(unit, Special):
            return None
        if not rest:
            break
    return rest
