"""Turns messages and texts into tokens, and refuses those that the model cannot take."""

from typing import Any

from unweight.errors import UnweightError

Messages = list[dict[str, str]]

# Tokenising takes hundreds of bytes a character, so a long text is first counted in pieces.
PIECE_CHARACTERS = 1 << 15
# Far more than a cut through a word, a special token or a run of spaces adds to the count.
_TOKENS_PER_CUT = 32


class BadPrompt(UnweightError):
    pass


class ContextFull(BadPrompt):
    pass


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


def encode_chat(tokenizer: Any, messages: Messages, context: int | None) -> list[int]:
    """The tokens of `messages` in the model's chat template, with the opening of an answer."""
    if context and len(messages) > context:  # Each takes a token, and much memory to render.
        raise _too_long(f"over {context}", context)
    try:
        text: str = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=False
        )
    except Exception as error:  # A template is a program, and can raise anything.
        raise BadPrompt(f"the model's chat template refuses the messages: {error}") from None
    return encode(tokenizer, text, context, add_special_tokens=False)


def encode(tokenizer: Any, text: str, context: int | None, add_special_tokens: bool) -> list[int]:
    """The tokens of `text`, provided that they leave room in `context` for an answer."""
    try:
        text.encode()
    except UnicodeEncodeError:  # Python passes undecodable input on as lone surrogates.
        raise BadPrompt("the prompt is not UTF-8 text") from None

    def tokenize(text: str, add_special_tokens: bool) -> list[int]:
        encoded = tokenizer(text, add_special_tokens=add_special_tokens, verbose=False)
        return list(encoded["input_ids"])

    if context and len(text) > PIECE_CHARACTERS:
        at_least = 0
        for start in range(0, len(text), PIECE_CHARACTERS):
            piece = text[start : start + PIECE_CHARACTERS]
            at_least += len(tokenize(piece, False)) - _TOKENS_PER_CUT
            if at_least >= context:
                raise _too_long(f"over {at_least}", context)
    tokens = tokenize(text, add_special_tokens)
    if not tokens:
        raise BadPrompt("the model's tokenizer finds no tokens in the prompt")
    if context and len(tokens) >= context:
        raise _too_long(str(len(tokens)), context)
    return tokens


def _too_long(count: str, context: int) -> ContextFull:
    return ContextFull(
        f"the prompt has {count} tokens, and the model's context is {context}, answer included"
    )
