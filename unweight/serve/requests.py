"""Reads a chat request, and checks what it may say. Fields that are not named here are ignored."""

import json
import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from fastapi import Request
from pydantic import BaseModel, Field, ValidationError
from starlette.requests import ClientDisconnect

from unweight.integrations.transformers.text.sampling import Sampling
from unweight.serve.replies import ApiError

MAX_BODY_BYTES = 4 << 20

Stop = Annotated[str, Field(max_length=1000)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Count = Annotated[int, Field(ge=1)]
# Or a body with a million bad items would make a million errors.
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


# Only text, so the server never fetches an address for a client.
Part = Annotated[TextPart | RefusalPart, Field(discriminator="type")]


@dataclass(slots=True)
class Message:
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[list[Part], _FIRST_FAULT] | None = None
    refusal: Any = None
    tool_calls: Any = None
    function_call: Any = None

    def __post_init__(self) -> None:
        if self.content is None and (self.tool_calls or self.function_call):
            raise ValueError("tool calls are not supported")
        if self.content is None and self.role != "assistant":
            raise ValueError("content is required")

    def for_template(self) -> dict[str, str]:
        if isinstance(self.content, list):
            text = "".join(part.text for part in self.content)
        else:
            text = str(self.refusal or "") if self.content is None else self.content
        return {"role": "system" if self.role == "developer" else self.role, "content": text}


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
    # To ignore these would be to answer another question than the one that was asked.
    n: Literal[1] | None = None
    logprobs: Literal[False] | None = None
    tools: Annotated[list[Any], Field(max_length=0)] | None = None
    logit_bias: Annotated[dict[str, Any], Field(max_length=0)] | None = None
    response_format: PlainText | None = None

    @property
    def stops(self) -> list[str]:
        return list(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop or []))

    @property
    def sampling(self) -> Sampling:
        return Sampling(
            self.temperature, self.top_p, self.seed, self.frequency_penalty, self.presence_penalty
        )


async def read_body(request: Request) -> bytearray:
    # A web page can post plain text to a local port without asking first, but not JSON.
    kind = request.headers.get("content-type", "").partition(";")[0]
    if kind.strip().lower() != "application/json":
        raise ApiError(415, "the Content-Type must be application/json")
    body = bytearray()
    try:
        async for part in request.stream():
            body += part
            if len(body) > MAX_BODY_BYTES:
                raise ApiError(413, f"the body is over {MAX_BODY_BYTES:,} bytes")
    except ClientDisconnect:
        raise ApiError(400, "the client left") from None
    return body


def parse_request(body: bytearray) -> ChatRequest:
    try:
        # pydantic's own parser takes more memory for a body of many small objects.
        return ChatRequest.model_validate(json.loads(body))
    except ValidationError as error:
        faults = error.errors(include_input=False)
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"the body: Invalid JSON: {error}") from None
    fault = max(faults, key=lambda fault: len(fault["loc"]))
    # The other steps name the member of a union that was tried.
    steps = [step for step in map(str, fault["loc"]) if not re.search(r"\[|\bstr$", step)]
    param = ".".join(steps) or None
    raise ApiError(400, f"{param or 'the body'}: {fault['msg']}", param=param)
