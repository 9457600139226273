"""Reads a chat request, and checks what it may say. Fields that are not named here are ignored."""

import json
import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, ValidationError

from unweight.integrations.transformers.text.sampling import Sampling
from unweight.serve.replies import ApiError

Stop = Annotated[str, Field(max_length=1000)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Count = Annotated[int, Field(ge=1)]
# Stops at a list's first bad item, or a million of them would make a million errors.
_FIRST_FAULT = Field(fail_fast=True)
# Fields that ask for what this server lacks: what that is, and the values that do not ask for it.
# To ignore them would be to answer another question than the one that was asked.
_REFUSED: dict[str, tuple[str, tuple[Any, ...]]] = {
    "n": ("several answers to one request", (1,)),
    "logprobs": ("log probabilities", (False,)),
    "logit_bias": ("biases for tokens", ({},)),
    "tools": ("tool calls", ([],)),
    "functions": ("tool calls", ([],)),
}


def _unsupported(param: str, feature: str) -> ApiError:
    message = (
        f"{param}: this server does not support {feature}; "
        "for that, serve the model with vLLM and Unweight's plug-in"
    )
    return ApiError(400, message, param=param, code="unsupported_parameter")


# A body can hold over 100,000 of these, so they have slots and are not pydantic's models.
@dataclass(slots=True)
class TextPart:
    type: Literal["text"]
    text: str


@dataclass(slots=True)
class RefusalPart:
    type: Literal["refusal"]
    refusal: str

    @property
    def text(self) -> str:
        return self.refusal


# Only text is accepted, so the server never fetches an address for a client.
Part = Annotated[TextPart | RefusalPart, Field(discriminator="type")]


@dataclass(slots=True)
class Message:
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[list[Part], _FIRST_FAULT] | None = None
    refusal: Any = None
    reasoning_content: Any = None

    def __post_init__(self) -> None:
        if self.content is None and self.role != "assistant":
            raise ValueError("content is required")

    def for_template(self) -> dict[str, str]:
        """This message with its content as one text, and a role that templates know."""
        if isinstance(self.content, list):
            text = "".join(part.text for part in self.content)
        else:
            text = str(self.refusal or "") if self.content is None else self.content
        message = {"role": "system" if self.role == "developer" else self.role, "content": text}
        if isinstance(self.reasoning_content, str):  # The template decides whether it stays.
            message["reasoning_content"] = self.reasoning_content
        return message


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class PlainText(BaseModel):
    type: Literal["text"]


class ChatRequest(BaseModel):
    messages: Annotated[list[Message], Field(min_length=1), _FIRST_FAULT]
    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    seed: Annotated[int, Field(ge=-(1 << 63), lt=1 << 64)] | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=16), _FIRST_FAULT] | None = None
    response_format: PlainText | None = None

    @property
    def stops(self) -> list[str]:
        return list(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop or []))

    @property
    def sampling(self) -> Sampling:
        return Sampling(
            self.temperature, self.top_p, self.seed, self.frequency_penalty, self.presence_penalty
        )


def parse_request(body: bytearray) -> ChatRequest:
    """The request in a JSON body. Raises an `ApiError` that names the first field at fault."""
    try:
        # pydantic's own parser takes more memory for a body of many small objects.
        fields = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"the body: Invalid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise ApiError(400, "the body: must be a JSON object")
    _refuse_unsupported(fields)
    try:
        return ChatRequest.model_validate(fields)
    except ValidationError as error:
        faults = error.errors(include_input=False)
    fault = max(faults, key=lambda fault: len(fault["loc"]))
    # The other steps name the member of a union that was tried.
    steps = [step for step in map(str, fault["loc"]) if not re.search(r"\[|\bstr$", step)]
    param = ".".join(steps)
    if fault["type"] == "union_tag_invalid":
        raise _unsupported(param, "content other than text")
    if param == "response_format.type" and fault["type"] == "literal_error":
        raise _unsupported(param, "structured answers, such as JSON")
    raise ApiError(400, f"{param}: {fault['msg'].removeprefix('Value error, ')}", param=param)


def _refuse_unsupported(fields: dict[str, Any]) -> None:
    for name, (feature, harmless) in _REFUSED.items():
        if fields.get(name) not in (None, *harmless):
            raise _unsupported(name, feature)
    messages = fields.get("messages")
    for index, message in enumerate(messages if isinstance(messages, list) else ()):
        is_empty = isinstance(message, dict) and message.get("content") is None
        if is_empty and (message.get("tool_calls") or message.get("function_call")):
            raise _unsupported(f"messages.{index}", "tool calls")
