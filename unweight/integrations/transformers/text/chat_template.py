"""Finds a model's chat template, and gives it each message in the shape that it reads.

Some templates read a message's content as a string, and others as a list of parts. Given the wrong
one, most write nothing and raise nothing. So the shape is found by trial, with a marker.
Markers also show that each message of a conversation reaches the prompt.
"""

import contextlib
import inspect
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import transformers

from unweight.errors import UnweightError
from unweight.integrations.transformers.text import prompts
from unweight.integrations.transformers.text.prompts import BadPrompt, Messages

Shape = Callable[[str], Any]

# A variable of one of these names would not reach the template, and would steer its rendering.
RESERVED_VARIABLES = frozenset(
    inspect.signature(transformers.PreTrainedTokenizerBase.apply_chat_template).parameters
) | {"messages", "conversations"}

_SHAPES: tuple[Shape, ...] = (str, lambda text: [{"type": "text", "text": text}])
_MARKER = "30517578125"  # Digits, which no filter of case or of markup changes.
# For each role, the roles of a short conversation whose last message of that role is the marker.
_TRIALS = {
    "user": ("user",),
    "system": ("user",),
    "assistant": ("user", "assistant", "user"),
    "tool": ("user", "assistant", "tool"),
}


class ChatTemplate:
    """A Jinja template, with the tokenizer that renders it."""

    def __init__(self, tokenizer: Any, source: str, *, adds_bos: bool = False) -> None:
        """Raises `BadPrompt` if a user's message cannot reach the prompt."""
        self._tokenizer, self.source, self._adds_bos = tokenizer, source, adds_bos
        self._shapes: dict[str, Shape] = {}
        self._shapes["user"] = self._find_shape("user")
        for role in list(_TRIALS)[1:]:
            # `encode` refuses such a message, to whoever sends one.
            with contextlib.suppress(BadPrompt):
                self._shapes[role] = self._find_shape(role)

    def encode(
        self, messages: Messages, context: int | None, variables: dict[str, Any] | None = None
    ) -> list[int]:
        """The tokens of `messages` and of an answer's opening, if they leave room in `context`."""
        if context and len(messages) > context:  # Each takes a token, and much memory to render.
            raise prompts.too_long(f"over {context}", context)
        shaped, variables = self._shaped(messages, self._shapes["user"]), variables or {}
        text = self._apply(shaped, tokenize=False, **variables)
        prompts.check_text(self._tokenizer, text, context)
        self._check_each_arrives(messages, variables)
        # A tokenizer can be set to keep control tokens out of messages, and needs them for that.
        options = {"return_dict": False, "tokenizer_kwargs": {"verbose": False}}
        tokens = self._apply(shaped, **options, **variables)
        if self._adds_bos and tokens[:1] != [self._tokenizer.bos_token_id]:
            tokens = [self._tokenizer.bos_token_id, *tokens]
        return prompts.check_tokens(tokens, context)

    def _check_each_arrives(self, messages: Messages, variables: dict[str, Any]) -> None:
        """Raise if the template drops a message, as many do for its role or for its place.

        The text itself cannot be looked for, since templates trim it and cut out past reasoning.
        """
        texts = {i: m["content"] for i, m in enumerate(messages) if m["content"].strip()}
        marked = [
            message | {"content": f"{texts[i]}{_MARKER}{i}."} if i in texts else message
            for i, message in enumerate(messages)
        ]
        text = self._apply(self._shaped(marked, self._shapes["user"]), tokenize=False, **variables)
        found = set(re.findall(rf"{_MARKER}(\d+)\.", text))
        for index in (i for i in texts if str(i) not in found):
            role = messages[index]["role"]
            cure = "; put its text in a user message" if role in ("system", "tool") else ""
            raise BadPrompt(
                f"the model's chat template leaves out message {index + 1}, the {role}'s{cure}"
            )

    def _find_shape(self, role: str) -> Shape:
        """The first shape in which a marker from `role` reaches the prompt."""
        failures: list[BadPrompt] = []
        # Some templates need a system message, and others forbid one.
        for roles in (_TRIALS[role], ("system", *_TRIALS[role])):
            if role not in roles:
                continue
            messages = [{"role": each, "content": "Hello"} for each in roles]
            next(m for m in reversed(messages) if m["role"] == role)["content"] = _MARKER
            for shape in _SHAPES:
                try:
                    if _MARKER in self._apply(self._shaped(messages, shape), tokenize=False):
                        return shape
                except BadPrompt as error:
                    failures.append(error)
                else:
                    failures.insert(0, BadPrompt(f"the chat template leaves out the {role}'s text"))
        raise failures[0]

    def _shaped(self, messages: Messages, otherwise: Shape) -> list[dict[str, Any]]:
        return [
            message | {"content": self._shapes.get(message["role"], otherwise)(message["content"])}
            for message in messages
        ]

    def _apply(self, messages: list[dict[str, Any]], **options: Any) -> Any:
        try:
            return self._tokenizer.apply_chat_template(
                messages, chat_template=self.source, add_generation_prompt=True, **options
            )
        except Exception as error:  # A template is a program, and can raise anything.
            raise BadPrompt(f"the model's chat template refuses the messages: {error}") from None


def read_chat_template(folder: Path, config: Any, tokenizer: Any) -> ChatTemplate | None:
    """The template of the model's processor if it has one, or else of its tokenizer, if any."""
    has_processor = type(config) in transformers.PROCESSOR_MAPPING
    source = tokenizer.chat_template
    if has_processor or not source:
        # The processor itself is not built, since that needs libraries for images or sound.
        settings, _ = transformers.ProcessorMixin.get_processor_dict(folder, local_files_only=True)
        source = settings.get("chat_template") or source
    if not source:
        return None
    if isinstance(source, dict):
        if "default" not in source:
            names = ", ".join(sorted(source))
            raise UnweightError(f"{folder}: has the chat templates {names}, and no default one")
        source = source["default"]
    # Unlike a tokenizer, a processor puts this token before a template that lacks it.
    adds_bos = has_processor and tokenizer("")["input_ids"][:1] == [tokenizer.bos_token_id]
    try:
        return ChatTemplate(tokenizer, source, adds_bos=adds_bos)
    except BadPrompt as error:
        raise UnweightError(f"{folder}: {error}") from None
