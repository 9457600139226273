"""Answers, stream chunks and errors, in the shapes of OpenAI's specification."""

import json
import time
import uuid
from typing import Any

from fastapi import Response

from unweight.integrations.transformers.text.generation import Generation
from unweight.integrations.transformers.text.reasoning import Reasoning


class ApiError(Exception):
    """A refusal or a failure, as OpenAI's error object.

    `param` is the request's field at fault, and `code` is for a client's program to test.
    """

    def __init__(
        self,
        status: int,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        headers: dict[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.headers = status, headers
        kind = "invalid_request_error" if status < 500 else "server_error"
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}

    def response(self) -> Response:
        return Response(json.dumps(self.body), self.status, self.headers, "application/json")


def shutting_down() -> ApiError:
    return ApiError(503, "the server is shutting down")


def event(data: dict[str, Any]) -> str:
    """One server-sent event."""
    return f"data: {json.dumps(data)}\n\n"


class Reply:
    """One answer, whole or as the events of a stream."""

    def __init__(self, model_name: str, streams_usage: bool) -> None:
        self._streams_usage = streams_usage
        self._head = {
            "id": f"chatcmpl-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model_name,
        }

    def whole(self, done: Generation) -> dict[str, Any]:
        message = {"role": "assistant", "content": done.text, "refusal": None}
        if done.reasoning:
            message["reasoning_content"] = done.reasoning
        choices = [_choice(done, message=message)]
        return self._head | {"object": "chat.completion", "choices": choices, "usage": _usage(done)}

    def opening(self) -> str:
        return self._chunk([_choice(None, delta={"role": "assistant", "content": ""})])

    def piece(self, text: str) -> str:
        field = "reasoning_content" if isinstance(text, Reasoning) else "content"
        return self._chunk([_choice(None, delta={field: text})])

    def closing(self, done: Generation) -> str:
        last = self._chunk([_choice(done, delta={})])
        return last + self._chunk([], _usage(done)) if self._streams_usage else last

    def _chunk(self, choices: list[dict[str, Any]], usage: dict[str, Any] | None = None) -> str:
        chunk = self._head | {"object": "chat.completion.chunk", "choices": choices}
        return event(chunk | {"usage": usage} if self._streams_usage else chunk)


def _choice(done: Generation | None, **content: Any) -> dict[str, Any]:
    reason = done and ("stop" if done.is_complete else "length")
    return {"index": 0, **content, "logprobs": None, "finish_reason": reason}


def _usage(done: Generation) -> dict[str, Any]:
    return {
        "prompt_tokens": done.prompt_tokens,
        "completion_tokens": done.new_tokens,
        "total_tokens": done.prompt_tokens + done.new_tokens,
        "prompt_tokens_details": {"cached_tokens": done.cached_tokens},
    }
