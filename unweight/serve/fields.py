"""Refuses each field of a request that the server neither follows nor knows to be harmless.

To ignore one would be to answer another question than the one that was asked.
"""

from collections.abc import Collection
from typing import Any

from unweight.serve.replies import ApiError

# Fields that change no answer, whatever they hold: labels, and hints for billing or for speed.
_HARMLESS = {
    *("user", "metadata", "safety_identifier", "request_id", "store", "service_tier", "priority"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "prediction"),
    *("parallel_tool_calls", "include_obfuscation"),
    *("cache_control", "prompt_cache_breakpoint", "annotations"),
}
# Fields of OpenAI's and vLLM's, with the values that ask for what this server does anyway.
_DEFAULTS: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("n", "best_of", "length_penalty"), (1,)),
    **dict.fromkeys(("top_logprobs", "min_tokens"), (0,)),
    **dict.fromkeys(("logprobs", "echo", "ignore_eos", "use_beam_search"), (False,)),
    **dict.fromkeys(("continue_final_message", "include_stop_str_in_output"), (False,)),
    **dict.fromkeys(("add_generation_prompt", "skip_special_tokens"), (True,)),
    **dict.fromkeys(("tools", "functions", "tool_calls", "stop_token_ids", "bad_words"), ([],)),
    **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
    "logit_bias": ({},),
    "modalities": (["text"],),
    "continuous_usage_stats": (False,),
}
_FEATURES = {
    **dict.fromkeys(("tools", "tool_calls", "tool_choice"), "tool calls"),
    **dict.fromkeys(("functions", "function_call"), "tool calls"),
    **dict.fromkeys(("logprobs", "top_logprobs"), "log probabilities"),
    "n": "several answers to one request",
    "logit_bias": "biases for tokens",
}
_MAX_NAME_CHARACTERS = 100  # Of a field's name in an error.


def unsupported(param: str, feature: str) -> ApiError:
    message = (
        f"{param}: this server does not support {feature}; "
        "leave it out, or serve the model with vLLM and Unweight's plug-in"
    )
    return ApiError(400, message, param=param, code="unsupported_parameter")


def refuse_others(fields: Any, followed: Collection[str], prefix: str = "") -> None:
    """Raise for the first of a JSON object's `fields` that would be ignored, and may matter."""
    for name, value in fields.items() if isinstance(fields, dict) else ():
        if not (name in followed or name in _HARMLESS or value in (None, *_DEFAULTS.get(name, ()))):
            otherwise = "this value" if name in _DEFAULTS else "this field"
            raise unsupported(prefix + name[:_MAX_NAME_CHARACTERS], _FEATURES.get(name, otherwise))
