"""One sequence of tokens and its cache. Our own token loop runs the model only through it."""

import copy
import inspect
import sys
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from unweight.integrations.transformers.decoder.engine_step import EngineCall, observing
from unweight.integrations.transformers.decoder.graphs import run_model
from unweight.integrations.transformers.decoder.lending import cache_argument
from unweight.integrations.transformers.families import family_of
from unweight.integrations.transformers.text import direct_steps
from unweight.integrations.transformers.text.prompts import context_tokens
from unweight.torch.engine.spec import Unsupported

# Models of no `Family` that have recurrent state and take several tokens after cached ones. Others,
# such as Mamba and Jamba, silently start again from an empty state.
_OTHER_HYBRIDS = {"granitemoehybrid", "lfm2", "qwen3_next"}


def can_continue(model: Any) -> bool:
    """Whether the model is known to give the same logits for a prompt in chunks as for it whole."""
    config = model.config.get_text_config()
    kind, family = config.model_type, family_of(config)
    if kind in _OTHER_HYBRIDS or (family and family.is_hybrid):
        return True
    # RecurrentGemma keeps its state in its modules, where no cache shows it.
    if model.config.is_encoder_decoder or kind == "recurrent_gemma":
        return False
    return bool(model.is_backend_compatible()) and all(
        type(layer) in (DynamicLayer, DynamicSlidingWindowLayer)
        for layer in DynamicCache(config=model.config).layers
    )


class CachedSequence:
    """The tokens that a model has seen, with their KV cache and recurrent state."""

    def __init__(self, model: Any) -> None:
        self.tokens: list[int] = []
        self._model, self._device = model, model.device
        self._cache = DynamicCache(config=model.config)
        # A sliding window forgets its past, and a recurrent state cannot be wound back.
        self.can_crop = all(type(layer) is DynamicLayer for layer in self._cache.layers)
        accepted = inspect.signature(model.forward).parameters
        self._cache_argument = cache_argument(model)
        self._takes_positions = "position_ids" in accepted
        self._options: dict[str, Any] = {"use_cache": True, "return_dict": True}
        if "logits_to_keep" in accepted:
            self._options["logits_to_keep"] = 1
        self._context = context_tokens(model.config) or sys.maxsize
        self._decoder: Any = None  # The module whose layers the engine ran in the latest pass.
        self._direct: direct_steps.DirectSteps | None = None
        self._block_end = 0  # The length at which direct steps are next tried.
        self.obstacle: str | None = None  # Why the latest block has no direct steps.

    def step(self, tokens: list[int]) -> Tensor:
        """Append `tokens`, and return the next one's logits, as FP32 of shape (1, vocabulary).

        The caller may overwrite them. After an exception the sequence must be dropped.
        """
        self._end_block()
        return self._forward(tokens)[0]

    def append(self, token: int) -> Tensor:
        """As `step` for one token of an answer. The model must not change between two calls."""
        position = len(self.tokens)
        if position >= self._block_end:
            return self._start_block(token)
        if self._direct is None:
            return self._forward([token])[0]
        self.tokens.append(token)
        return self._direct.step(token, position)

    def _start_block(self, token: int) -> Tensor:
        """Append `token` through `forward`, and find out whether those after it can skip that."""
        self._end_block()
        start, rehearsal = len(self.tokens), None
        count = min(direct_steps.BLOCK_TOKENS, self._context - start)
        if self._decoder is None or count < 2:
            return self._forward([token])[0]
        self._block_end, self.obstacle = start + count, None
        vocabulary = self._model.config.get_text_config().vocab_size
        others = [vocabulary * i // count for i in range(1, count)]
        try:
            inputs = self._inputs([token, *others])
            rehearsal = direct_steps.Rehearsal(self._model, self._decoder, start, inputs)
        except Unsupported as obstacle:
            self.obstacle = str(obstacle)
        logits, call = self._forward([token])
        try:
            if rehearsal and call:
                self._direct = direct_steps.DirectSteps(rehearsal, call, logits, self._cache)
        except Unsupported as obstacle:
            self.obstacle = str(obstacle)
        return logits

    def _end_block(self) -> None:
        self._direct, self._block_end = None, 0

    def _forward(self, tokens: list[int]) -> tuple[Tensor, EngineCall | None]:
        """The logits after `tokens`, and the engine's call if it made just one."""
        with observing() as calls:
            logits: Tensor = run_model(self._model, self._inputs(tokens)).logits[:, -1]
        call = calls[0] if len(calls) == 1 else None
        self._decoder = call.decoder if call else None
        self.tokens += tokens
        return logits.to(self._device, torch.float32, copy=True), call

    def _inputs(self, tokens: list[int]) -> dict[str, Any]:
        """The arguments of `forward` that append `tokens`."""
        start, inputs = len(self.tokens), {self._cache_argument: self._cache, **self._options}
        if self._takes_positions:
            positions = torch.arange(start, start + len(tokens), device=self._device)
            inputs["position_ids"] = positions[None]
        if len(tokens) == 1:  # A fill carries the token to a GPU with no copy to wait for.
            inputs["input_ids"] = torch.full((1, 1), tokens[0], device=self._device)
        else:
            inputs["input_ids"] = torch.tensor([tokens], device=self._device)
        return inputs

    def crop(self, length: int) -> None:
        """Keep the first `length` tokens. Only if `can_crop`."""
        self._end_block()
        if length < len(self.tokens):
            self._cache.crop(length - len(self.tokens))
            del self.tokens[length:]

    def copy(self) -> "CachedSequence":
        """An independent copy, cache included."""
        self._end_block()  # Copying takes the cache back from the engine.
        twin = copy.copy(self)
        twin.tokens, twin._cache = list(self.tokens), copy.deepcopy(self._cache)
        return twin
