"""Keeps a model's reasoning apart from its answer, with transformers' response parser."""

import logging
import re
from collections.abc import Callable
from typing import Any

from unweight.integrations.transformers.text.text_stream import Special

logger = logging.getLogger(__name__)

_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
# What opens and closes the reasoning at an answer's start, in models with no response template.
_MARKERS = (
    ("<think>", "</think>"),
    ("<seed:think>", "</seed:think>"),
    ("[THINK]", "[/THINK]"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
    ("<|channel>thought", "<channel|>"),
)
# gpt-oss writes its answer as several messages, each on a channel.
_CHANNELS = {
    "reasoning_content": {"open": "<|channel|>analysis<|message|>", "close": "<|end|>"},
    "content": {"open_pattern": r"<\|channel\|>(?!analysis<).*?<\|message\|>", "close": "<|end|>"},
}
_NAMES_REASONING = re.compile("think|thought|reason", re.IGNORECASE)
_DELIMITERS = ("open", "open_pattern", "close", "close_pattern")


class Reasoning(str):
    """A piece of the model's reasoning, and not of its answer."""


class ResponseFormat:
    """How a chat model marks its reasoning: as its tokenizer says, or else in a well-known way."""

    def __init__(self, tokenizer: Any, chat_template: str) -> None:
        self._tokenizer = tokenizer
        self._opening: str | None = None  # The marker, if the format is one of `_MARKERS`.
        self._template = _stated_template(tokenizer)
        if self._template:
            return
        spelled = chat_template + " ".join(tokenizer.get_added_vocab())
        if "<|channel|>" in spelled and "<|message|>" in spelled:
            self._template = {"start_anchor": "<|start|>assistant", "fields": _CHANNELS}
        elif markers := next((pair for pair in _MARKERS if pair[1] in spelled), None):
            self._opening, closing = markers
            # Further on, the marker is only being talked about.
            reasoning = {"open_pattern": rf"\A\s*{re.escape(self._opening)}", "close": closing}
            fields = {"reasoning_content": reasoning, "content": {}}
            self._template = {"start_anchor_pattern": r"\A", "fields": fields}

    def parser_after(self, prompt: list[int]) -> Any:
        """A parser for the answer to `prompt`, which may have begun it. None with no format."""
        if self._template is None:
            return None
        prefix = self._tokenizer.decode(prompt, clean_up_tokenization_spaces=False)
        if self._opening:
            prefix = f"{self._opening}\n" if prefix.rstrip().endswith(self._opening) else ""
        return self._tokenizer.get_response_parser(self._template, prefix=prefix)


def _stated_template(tokenizer: Any) -> dict[str, Any] | None:
    """The tokenizer's own response template, if it has one that transformers can read."""
    if not (stated := tokenizer.response_template):
        return None
    try:
        template: dict[str, Any] = stated | {"fields": _text_fields(stated["fields"])}
        tokenizer.get_response_parser(template, prefix="")
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        logger.warning(f"the tokenizer's response template is ignored, as it is not valid: {error}")
        return None
    return template


def _text_fields(fields: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """The fields of a response template as plain text, so that none is lost or fails to parse.

    Tool calls are not offered, so any that the model writes are left in its answer.
    """
    if not any(name == "content" or _is_implicit(field) for name, field in fields.items()):
        fields = fields | {"content": {}}
    keeps_rest = any(_is_implicit(f) for name, f in fields.items() if name not in _REASONING_FIELDS)
    return {
        # A pattern with named groups is valid only beside a transform.
        name: {key: field[key] for key in _DELIMITERS if key in field} | {"transform": "{content}"}
        for name, field in fields.items()
        if name in _REASONING_FIELDS or _is_implicit(field) or not keeps_rest
    }


def _is_implicit(field: dict[str, Any]) -> bool:
    """Whether a field takes the text that lies outside all others."""
    return "open" not in field and "open_pattern" not in field


class Answer:
    """Sorts a stream of text into the reasoning and the answer, and leaves special tokens out.

    With no parser all is the answer. Special tokens are then shown from the first whose name
    speaks of reasoning, since without them the two would run together.
    """

    def __init__(self, write: Callable[[str], None], parser: Any) -> None:
        self._write, self._parser = write, parser
        self._shows_special = False
        self._special: set[str] = set()  # Those that the parser has been given.
        self._written = {str: "", Reasoning: ""}
        self._spaces = {str: "", Reasoning: ""}  # Held back, since neither text ends with any.

    @property
    def text(self) -> str:
        return self._written[str]

    @property
    def reasoning(self) -> str:
        return self._written[Reasoning]

    def add(self, piece: str) -> None:
        is_special = isinstance(piece, Special)
        if self._parser:
            self._special.update([piece] if is_special else ())
            self._take(self._parser.feed(piece))
            return
        self._shows_special |= is_special and bool(_NAMES_REASONING.search(piece))
        if self._shows_special or not is_special:
            self._emit(str, piece)

    def finish(self) -> None:
        if self._parser:
            self._take(self._parser.finalize()[1])

    def _take(self, events: list[dict[str, Any]]) -> None:
        for event in events:
            if event["type"] == "region_chunk":
                kind = Reasoning if event["field"] in _REASONING_FIELDS else str
                text = event["text"]
                for special in self._special:
                    text = text.replace(special, "")
                text = self._spaces[kind] + text if self._written[kind] else text.lstrip()
                self._spaces[kind] = text[len(text.rstrip()) :]
                self._emit(kind, text.rstrip())

    def _emit(self, kind: type[str], text: str) -> None:
        if text:
            self._written[kind] += text
            self._write(kind(text))
