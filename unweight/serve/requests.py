"""Reads a chat request, and checks the fields that the server follows."""

import json
import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, ValidationError

from unweight.integrations.transformers.text.chat_template import RESERVED_VARIABLES
from unweight.integrations.transformers.text.sampling import Sampling
from unweight.serve.fields import refuse_others, unsupported
from unweight.serve.replies import ApiError

Stop = Annotated[str, Field(max_length=1000)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Count = Annotated[int, Field(ge=1)]
# Stops at a list's first bad item, or a million of them would make a million errors.
_FIRST_FAULT = Field(fail_fast=True)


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
    refusal: str | None = None
    # The template decides what becomes of these.
    reasoning_content: str | None = None
    reasoning: str | None = None
    name: str | None = None
    tool_call_id: str | None = None

    def __post_init__(self) -> None:
        if self.content is None and self.role != "assistant":
            raise ValueError("content is required")

    def for_template(self) -> dict[str, str]:
        """This message with its content as one text, and a role that templates know."""
        content = self.content or ""
        text = content if isinstance(content, str) else "".join(part.text for part in content)
        message = {
            "role": "system" if self.role == "developer" else self.role,
            "content": text + (self.refusal or ""),
            "reasoning_content": self.reasoning or self.reasoning_content,
            "name": self.name,
            "tool_call_id": self.tool_call_id,
        }
        return {key: value for key, value in message.items() if value is not None}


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
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    # Logits are multiplied and divided by it, and must stay finite.
    repetition_penalty: Annotated[float, Field(ge=1e-3, le=1e3)] | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    seed: Annotated[int, Field(ge=-(1 << 63), lt=1 << 64)] | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=16), _FIRST_FAULT] | None = None
    response_format: PlainText | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    @property
    def stops(self) -> list[str]:
        return list(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop or []))

    @property
    def sampling(self) -> Sampling:
        return Sampling(**self.model_dump(include=set(Sampling.__dataclass_fields__)))


def parse_request(body: bytearray) -> ChatRequest:
    """The request in a JSON body. Raises an `ApiError` that names the first field at fault."""
    try:
        # pydantic's own parser takes more memory for a body of many small objects.
        fields = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"the body: Invalid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise ApiError(400, "the body: must be a JSON object")
    try:
        request = ChatRequest.model_validate(fields)
    except ValidationError as error:
        raise _explain(error) from None
    _refuse_ignored(fields)
    return request


def _explain(error: ValidationError) -> ApiError:
    fault = max(error.errors(include_input=False), key=lambda fault: len(fault["loc"]))
    # The other steps name the member of a union that was tried.
    steps = [step for step in map(str, fault["loc"]) if not re.search(r"\[|\bstr$", step)]
    param = ".".join(steps)
    if fault["type"] == "union_tag_invalid":
        return unsupported(param, "content other than text")
    if param == "response_format.type" and fault["type"] == "literal_error":
        return unsupported(param, "structured answers, such as JSON")
    return ApiError(400, f"{param}: {fault['msg'].removeprefix('Value error, ')}", param=param)


def _refuse_ignored(fields: dict[str, Any]) -> None:
    """Refuse what a valid request holds beside the fields above, at any depth."""
    refuse_others(fields, ChatRequest.model_fields)
    refuse_others(fields.get("stream_options"), StreamOptions.model_fields, "stream_options.")
    refuse_others(fields.get("response_format"), PlainText.model_fields, "response_format.")
    for index, message in enumerate(fields["messages"]):
        refuse_others(message, Message.__dataclass_fields__, f"messages.{index}.")
        content = message.get("content")
        for number, part in enumerate(content if isinstance(content, list) else ()):
            refuse_others(part, ("type", part["type"]), f"messages.{index}.content.{number}.")
    for name in sorted(RESERVED_VARIABLES.intersection(fields.get("chat_template_kwargs") or ())):
        raise unsupported(f"chat_template_kwargs.{name}", "this name for a template's variable")
