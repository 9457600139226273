"""Turns tokens into text as they arrive."""

from collections.abc import Callable, Sequence
from typing import Any


class TextStream:
    """Writes text as soon as it is certain: whole characters, and nothing of a stop text."""

    def __init__(self, tokenizer: Any, write: Callable[[str], None], stops: Sequence[str]) -> None:
        self._tokenizer, self._write, self._stops = tokenizer, write, stops
        self.tokens: list[int] = []
        self.text = ""
        self.has_stopped = False
        self._held = ""
        # The tokens from `_context` to `_decoded` gave the latest text.
        self._context = self._decoded = 0

    def add(self, token: int) -> None:
        self.tokens.append(token)
        self._flush(is_final=False)

    def finish(self) -> None:
        self._flush(is_final=True)

    def _flush(self, is_final: bool) -> None:
        # A token's text depends on the one before it, and a character may span several.
        before, after = (
            self._tokenizer.decode(
                self.tokens[self._context : end],
                skip_special_tokens=True,
                clean_up_tokenization_spaces=False,
            )
            for end in (self._decoded, None)
        )
        if is_final or (len(after) > len(before) and not after.endswith("\ufffd")):
            self._held += after[len(before) :]
            self._context, self._decoded = self._decoded, len(self.tokens)
        end = len(self._held)
        if found := [at for stop in self._stops if (at := self._held.find(stop)) >= 0]:
            end, self.has_stopped = min(found), True
        elif self._stops and not is_final:  # Whatever could be the start of a stop text waits.
            starts = (
                i for i in range(end) if any(s.startswith(self._held[i:]) for s in self._stops)
            )
            end = next(starts, end)
        piece, self._held = self._held[:end], self._held[end:]
        if piece:
            self.text += piece
            self._write(piece)
