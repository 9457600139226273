"""Feeds prompts to a model in chunks, and keeps the cache so that a follow-up can reuse it."""

import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor

from unweight.integrations.transformers.text.sequence import CachedSequence

# A longer prompt is fed in chunks of this many tokens, so its activations take bounded memory.
PREFILL_TOKENS = 512
# A prompt's last tokens open the answer, and some templates write them differently once that answer
# is history. So they are computed in a step of their own, and the cache before it can be reused. A
# repeated prompt then computes them in the same batch as before, and so rounds alike.
TAIL_TOKENS = 16


def short_rope_tokens(model: Any) -> int:
    """The length at which LongRoPE changes to its long frequencies, or `sys.maxsize` without it."""
    rope = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        return int(rope["original_max_position_embeddings"])
    return sys.maxsize


class Conversation:
    """The cache of the latest prompt and answer, for the next prompt to reuse.

    A cache that cannot be cropped is also copied once, near the prompt's end. So there are never
    more than two, each of at most the model's context.
    """

    def __init__(self, model: Any, *, in_chunks: bool, keeps_cache: bool) -> None:
        self._model, self._in_chunks, self._keeps_cache = model, in_chunks, keeps_cache
        self._short_tokens = short_rope_tokens(model)
        self._is_long = False  # Whether the caches have LongRoPE's positions for long texts.
        self.reused_tokens = 0  # Of the latest prompt.
        self.clear()

    def clear(self) -> None:
        self._sequence = CachedSequence(self._model)
        self._snapshot: CachedSequence | None = None

    def prefill(self, prompt: list[int], is_cancelled: Callable[[], bool]) -> Tensor | None:
        """The logits that follow `prompt`, or None if it was cancelled between two chunks."""
        # With LongRoPE, no step of a long prompt may end among the short lengths.
        is_long = len(prompt) > self._short_tokens
        least = self._short_tokens + 1 if is_long else 1
        if not self._keeps_cache or is_long != self._is_long:
            self.clear()
        self._is_long = is_long
        tail = len(prompt) - TAIL_TOKENS if self._keeps_cache else 0
        self._rewind(prompt, tail)
        start = self.reused_tokens = len(self._sequence.tokens)
        ends = range(start + PREFILL_TOKENS, tail or len(prompt), PREFILL_TOKENS)
        for end in (*(ends if self._in_chunks else ()), max(tail, start)):
            if is_cancelled():
                return None
            if end >= least and end > len(self._sequence.tokens):
                self._sequence.step(prompt[len(self._sequence.tokens) : end])
        if self._keeps_cache and not self._sequence.can_crop:
            self._snapshot = None  # Freed before the next is made.
            self._snapshot = self._sequence.copy()
        if is_cancelled():
            return None
        return self._sequence.step(prompt[len(self._sequence.tokens) :])

    def append(self, token: int) -> Tensor:
        """The logits that follow one more token."""
        if len(self._sequence.tokens) != self._short_tokens:
            return self._sequence.append(token)
        tokens = [*self._sequence.tokens, token]
        self.clear()
        self._is_long = True
        return self._sequence.step(tokens)

    def _rewind(self, prompt: list[int], tail: int) -> None:
        """Keep the longest cached prefix of `prompt` that leaves a token to compute."""
        if self._sequence.can_crop:
            if (length := min(_shared_length(self._sequence.tokens, prompt), tail)) > 0:
                self._sequence.crop(length)
            else:
                self.clear()
        elif not _starts(self._sequence, prompt):
            snapshot = self._snapshot
            self.clear()
            if snapshot and _starts(snapshot, prompt):
                self._sequence, self._snapshot = snapshot.copy(), snapshot


def _shared_length(a: list[int], b: list[int]) -> int:
    differences = (i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(differences, min(len(a), len(b)))


def _starts(sequence: CachedSequence, prompt: list[int]) -> bool:
    """Whether `prompt` is the sequence's tokens and at least one more."""
    length = len(sequence.tokens)
    return length < len(prompt) and sequence.tokens == prompt[:length]
