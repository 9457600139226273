"""The routes. Answers are generated one at a time, in the order in which they were asked for."""

import asyncio
import logging
import threading
import time
from collections.abc import AsyncGenerator
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from unweight.integrations.transformers.text.generation import Generation, TextModel
from unweight.integrations.transformers.text.prompts import BadPrompt, ContextFull
from unweight.serve.admission import BODY, Admission
from unweight.serve.replies import ApiError, Reply, event, shutting_down
from unweight.serve.requests import ChatRequest, parse_request

logger = logging.getLogger(__name__)

Answer = AsyncGenerator[str | Generation, None]


class ChatServer:
    """Serves one model. `app` is the ASGI application, and `Admission` says who may use it."""

    def __init__(
        self,
        model: TextModel,
        name: str,
        api_key: str | None = None,
        loopback_name: str | None = "localhost",
    ) -> None:
        self._model, self._name = model, name
        self._card = {
            "id": name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "unweight",
        }
        # One thread tokenises, so that long prompts take their memory in turn.
        self._encoder, self._worker = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        # Requests wait here and not in the worker's queue, which would keep those that left.
        self._turn = asyncio.Lock()
        self._is_closed = asyncio.Event()
        self._admission = Admission(api_key, loopback_name)
        self.app = FastAPI(openapi_url=None)
        self.app.add_middleware(self._admission.around)
        self.app.get("/health")(self._report_health)
        self.app.get("/v1/models")(self._list_models)
        self.app.get("/v1/models/{name:path}")(self._describe_model)
        self.app.post("/v1/chat/completions")(self._chat)
        for kind in (ApiError, HTTPException, Exception):
            self.app.exception_handler(kind)(self._refuse)

    def close(self) -> None:
        """End each open request with an error. Call it from the event loop."""
        self._is_closed.set()
        self._admission.close()

    async def _refuse(self, request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):  # No such route, or no such method.
            error = ApiError(error.status_code, error.detail, headers=dict(error.headers or {}))
        elif not isinstance(error, ApiError):
            error = ApiError(500, "the request failed; the server's log says why")
        return error.response()

    async def _report_health(self) -> Response:
        return JSONResponse({"status": "ok"})

    async def _list_models(self) -> Response:
        return JSONResponse({"object": "list", "data": [self._card]})

    async def _describe_model(self, name: str) -> Response:
        self._check_name(name)
        return JSONResponse(self._card)

    def _check_name(self, name: str | None) -> None:
        if name not in (None, self._name):
            message = f"this server has only the model {self._name!r}"
            raise ApiError(404, message, param="model", code="model_not_found")

    async def _chat(self, request: Request) -> Response:
        # A web page can post plain text to a local port without asking first, but not JSON.
        kind = request.headers.get("content-type", "").partition(";")[0]
        if kind.strip().lower() != "application/json":
            raise ApiError(415, "the Content-Type must be application/json")
        loop, body = asyncio.get_running_loop(), request.scope[BODY]
        chat, prompt = await loop.run_in_executor(self._encoder, self._encode, body)
        reply = Reply(self._name, bool(chat.stream_options and chat.stream_options.include_usage))
        answer = self._answer(request, chat, prompt)
        if chat.stream:
            return _EventStream(_events(answer, reply))
        async with aclosing(answer):
            async for done in answer:
                if isinstance(done, Generation):
                    return JSONResponse(reply.whole(done))
        raise ApiError(400, "the client left")

    def _encode(self, body: bytearray) -> tuple[ChatRequest, list[int]]:
        """Parse and tokenise a request. Its body and messages are freed, since it may wait long."""
        try:
            chat = parse_request(body)
            self._check_name(chat.model)
            messages = [message.for_template() for message in chat.messages]
            prompt = self._model.encode_chat(messages, chat.chat_template_kwargs)
        except BadPrompt as error:
            code = "context_length_exceeded" if isinstance(error, ContextFull) else None
            raise ApiError(400, f"messages: {error}", param="messages", code=code) from None
        finally:
            body.clear()
        chat.messages, chat.chat_template_kwargs = [], None
        return chat, prompt

    async def _answer(self, request: Request, chat: ChatRequest, prompt: list[int]) -> Answer:
        """Yield an answer's pieces and then the whole, unless the client or the server leaves."""
        loop, cancelled = asyncio.get_running_loop(), threading.Event()
        pieces: asyncio.Queue[str | None] = asyncio.Queue()

        def write(piece: str) -> None:
            if chat.stream and not cancelled.is_set():
                loop.call_soon_threadsafe(pieces.put_nowait, piece)

        def generate() -> Generation:
            limit = chat.max_completion_tokens or chat.max_tokens
            return self._model.generate(
                prompt, limit, write, chat.sampling, chat.stops, cancelled.is_set
            )

        async def take_turn() -> Generation:
            async with self._turn:
                return await loop.run_in_executor(self._worker, generate)

        work = asyncio.ensure_future(take_turn())
        # Only a disconnection can follow the body.
        departure = asyncio.ensure_future(request.receive())
        closing = asyncio.ensure_future(self._is_closed.wait())
        endings = work, departure, closing
        for ending in endings:
            ending.add_done_callback(lambda _: pieces.put_nowait(None))
        try:
            while (piece := await pieces.get()) is not None:
                yield piece
            if work.done() and (error := work.exception()):
                logger.error(f"generation failed: {error}")
                raise ApiError(500, "generation failed; the server's log says why")
            if work.done():
                yield work.result()
            elif closing.done():
                raise shutting_down()
        finally:
            cancelled.set()
            for ending in endings:  # Work that has not started never will.
                ending.cancel()


class _EventStream(StreamingResponse):
    """A stream that closes its generator when it is cut off, and so stops the answer at once."""

    def __init__(self, events: AsyncGenerator[str, None]) -> None:
        super().__init__(events, media_type="text/event-stream")
        self._events = events

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._events):
            await super().__call__(scope, receive, send)


async def _events(answer: Answer, reply: Reply) -> AsyncGenerator[str, None]:
    """The events of a stream. The last is always [DONE], after an error too."""
    yield reply.opening()
    try:
        async with aclosing(answer):
            async for item in answer:
                yield reply.piece(item) if isinstance(item, str) else reply.closing(item)
    except ApiError as error:
        yield event(error.body)
    yield "data: [DONE]\n\n"
