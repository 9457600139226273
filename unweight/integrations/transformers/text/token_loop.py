"""Our own loop over tokens: it picks what transformers' `generate` picks, with far less Python.

`generate` still reads the generation config and builds the logits processors. It hands them over
through `custom_generate`, its extension point for decoding methods.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin

from unweight.errors import UnweightError
from unweight.integrations.transformers.families import FAMILIES
from unweight.integrations.transformers.text.conversation import Conversation, short_rope_tokens
from unweight.integrations.transformers.text.sampling import TokenPicker
from unweight.integrations.transformers.text.sequence import can_continue

_KNOWN_SETTINGS = {
    # The loop follows these itself, or the caller overrides them.
    *("do_sample", "bos_token_id", "eos_token_id", "pad_token_id", "use_cache"),
    *("max_length", "max_new_tokens", "num_beams", "num_return_sequences", "stop_strings"),
    # These become logits processors.
    *("temperature", "top_k", "top_p", "min_p", "typical_p", "repetition_penalty"),
    *("no_repeat_ngram_size", "bad_words_ids", "suppress_tokens", "begin_suppress_tokens"),
    *("min_length", "min_new_tokens", "forced_bos_token_id", "forced_eos_token_id"),
    *("encoder_repetition_penalty", "renormalize_logits"),
    # These do nothing with one beam and no assistant, and older configs spell them out.
    *("length_penalty", "early_stopping", "num_beam_groups", "transformers_version"),
    *("num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold"),
    *("assistant_lookbehind", "target_lookbehind"),
}


def explain_unsupported(model: Any) -> str | None:
    """The reason that this model needs transformers' own loop, or None if ours gives the same."""
    kind = model.config.model_type
    if not can_continue(model):
        return f"Unweight does not know the cache of {kind} models"
    if not (kind in FAMILIES and FAMILIES[kind].overrides_generate):
        if name := next(_overrides(type(model)), None):
            return f"{kind} models have their own {name}"
        if short_rope_tokens(model) != sys.maxsize:
            return f"Unweight does not know how {kind} models follow LongRoPE"
    settings = model.generation_config.to_dict()
    if settings.get("cache_implementation") in ("dynamic", "hybrid"):  # Both mean the default.
        del settings["cache_implementation"]
    # Keys that transformers does not define are ignored by its loop too.
    for name in vars(GenerationConfig()):
        if settings.get(name) and name not in _KNOWN_SETTINGS and not name.startswith("_"):
            return f"its generation config sets {name}"
    return None


def _overrides(model_class: type) -> Iterator[str]:
    """The methods of generation that the model's classes redefine, other than our own classes."""
    for owner in model_class.__mro__:
        if not (issubclass(GenerationMixin, owner) or owner.__module__.startswith("unweight.")):
            for name, value in vars(GenerationMixin).items():
                if inspect.isfunction(value) and name in vars(owner):
                    yield name


def stock_generate(model: Any, ids: Tensor, **settings: Any) -> Any:
    """Call transformers' `generate`. If it refuses the generation config, the error is one line."""
    try:
        return model.generate(ids, attention_mask=torch.ones_like(ids), **settings)
    except (ValueError, ImportError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise UnweightError(
            f"{model.name_or_path}: transformers refuses its generation config: {cause}"
        ) from error


def run_token_loop(
    model: Any,
    conversation: Conversation,
    prompt: list[int],
    settings: dict[str, Any],
    is_seeded: bool,
    take: Callable[[int], bool],
    is_cancelled: Callable[[], bool],
) -> None:
    """Give `take` each new token, until it returns False. `settings` are as for `generate`."""

    def hand_over(
        model: Any, ids: Tensor, logits_processor: Any, generation_config: Any, **_: Any
    ) -> Any:
        return list(logits_processor), generation_config.do_sample

    ids = torch.tensor([prompt], device=model.device)
    processors, samples = stock_generate(model, ids, custom_generate=hand_over, **settings)
    picker = TokenPicker(ids, processors, samples=samples, is_seeded=is_seeded)
    logits = conversation.prefill(prompt, is_cancelled)
    while logits is not None and take(token := picker.pick(logits)):
        logits = conversation.append(token)
