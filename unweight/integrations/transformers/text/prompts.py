"""Turns texts into tokens, and refuses those that the model cannot take."""

from typing import Any

from unweight.errors import UnweightError

Messages = list[dict[str, str]]

# Tokenising takes hundreds of bytes a character, so a long text is first counted in pieces.
PIECE_CHARACTERS = 1 << 15
# Far more than a cut through a word, a special token or a run of spaces adds to the count.
_TOKENS_PER_CUT = 32


class BadPrompt(UnweightError):
    """A prompt that the model cannot take."""


class ContextFull(BadPrompt):
    """A prompt that leaves no room for an answer."""


def context_tokens(config: Any) -> int | None:
    """The most tokens that a model's prompt and answer may have together, if it says."""
    config = config.get_text_config()
    stated: int | None = getattr(config, "max_position_embeddings", None)
    rope = getattr(config, "rope_parameters", None) or {}
    if stated and rope.get("rope_type") == "yarn" and rope.get("factor"):
        # People turn YaRN on to lengthen the context, and leave the stated length as it was.
        trained = rope.get("original_max_position_embeddings") or stated
        return max(stated, int(trained * rope["factor"]))
    return stated if stated and stated > 0 else None


def system_messages(system: str | None) -> Messages:
    return [] if system is None else [{"role": "system", "content": system}]


def encode(tokenizer: Any, text: str, context: int | None) -> list[int]:
    """The tokens of `text`, provided that they leave room in `context` for an answer."""
    check_text(tokenizer, text, context)
    return check_tokens(tokenizer(text, verbose=False)["input_ids"], context)


def check_text(tokenizer: Any, text: str, context: int | None) -> None:
    """Refuse a text that is not UTF-8, or is so long that to tokenise it whole would be a waste."""
    try:
        text.encode()
    except UnicodeEncodeError:  # Python passes undecodable input on as lone surrogates.
        raise BadPrompt("the prompt is not UTF-8 text") from None
    if context and len(text) > PIECE_CHARACTERS:
        at_least = 0
        for start in range(0, len(text), PIECE_CHARACTERS):
            piece = text[start : start + PIECE_CHARACTERS]
            tokens = tokenizer(piece, add_special_tokens=False, verbose=False)["input_ids"]
            at_least += len(tokens) - _TOKENS_PER_CUT
            if at_least >= context:
                raise too_long(f"over {at_least}", context)


def check_tokens(tokens: list[int], context: int | None) -> list[int]:
    """`tokens`, provided that there are some and that they leave room in `context`."""
    if not tokens:
        raise BadPrompt("the model's tokenizer finds no tokens in the prompt")
    if context and len(tokens) >= context:
        raise too_long(str(len(tokens)), context)
    return tokens


def too_long(count: str, context: int) -> ContextFull:
    return ContextFull(
        f"the prompt has {count} tokens, and the model's context is {context}, answer included"
    )
