"""One sequence of tokens and its cache. Our own token loop runs the model only through `step`."""

import copy
import inspect
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from unweight.integrations.transformers.decoder.graphs import run_model
from unweight.integrations.transformers.families import family_of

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
        self._cache_argument = "cache" if "cache" in accepted else "past_key_values"
        self._takes_positions = "position_ids" in accepted
        self._options: dict[str, Any] = {"use_cache": True, "return_dict": True}
        if "logits_to_keep" in accepted:
            self._options["logits_to_keep"] = 1

    def step(self, tokens: list[int]) -> Tensor:
        """Append `tokens`, and return the next one's logits, as FP32 of shape (1, vocabulary).

        The caller may overwrite them. After an exception the sequence must be dropped.
        """
        start, inputs = len(self.tokens), {self._cache_argument: self._cache, **self._options}
        if self._takes_positions:
            positions = torch.arange(start, start + len(tokens), device=self._device)
            inputs["position_ids"] = positions[None]
        if len(tokens) == 1:  # A fill carries the token to a GPU with no copy to wait for.
            inputs["input_ids"] = torch.full((1, 1), tokens[0], device=self._device)
        else:
            inputs["input_ids"] = torch.tensor([tokens], device=self._device)
        logits: Tensor = run_model(self._model, inputs).logits[:, -1]
        self.tokens += tokens
        return logits.to(self._device, torch.float32, copy=True)

    def crop(self, length: int) -> None:
        """Keep the first `length` tokens. Only if `can_crop`."""
        if length < len(self.tokens):
            self._cache.crop(length - len(self.tokens))
            del self.tokens[length:]

    def copy(self) -> "CachedSequence":
        """A sequence that later steps of this one do not change."""
        twin = copy.copy(self)
        twin.tokens, twin._cache = list(self.tokens), copy.deepcopy(self._cache)
        return twin
