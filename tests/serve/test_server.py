"""The server on loopback, through the official client and as plain HTTP."""

import contextlib
import json
import os
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest
from chat_server import CHAT, KEY, ask, error_of, fetch, send, serving, wait_until
from openai.types import Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk

import unweight
from unweight.integrations.transformers.text import conversation
from unweight.integrations.transformers.text.load import load_text_model
from unweight.serve import admission
from unweight.serve.admission import MAX_BODY_BYTES

from chat_models import save_reasoner, watching

FRANCE = {"model": "smol", "messages": ask("What is the capital of France?"), "max_tokens": 12}
BRIEF = FRANCE | {"max_tokens": 1}


@pytest.fixture(scope="module")
def folder(real_model, tmp_path_factory):
    path = tmp_path_factory.mktemp("served") / "smol"
    unweight.compress(real_model, path, purpose="inference")
    return path


@pytest.fixture(scope="module")
def text_model(folder):
    return load_text_model(folder, keeps_cache=True)


@pytest.fixture(scope="module")
def port(text_model):
    with serving(text_model) as (_, port):
        yield port


def client_for(port):
    return openai.OpenAI(
        base_url=f"http://127.0.0.1:{port}/v1",
        api_key=KEY,
        max_retries=0,
        http_client=openai.DefaultHttpxClient(trust_env=False),
    )


@pytest.fixture
def chat(port):
    with client_for(port) as client:
        yield client.chat.completions.create


def streamed(chunks):
    return "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)


@contextlib.contextmanager
def pausing(text_model):
    """Holds the model at its first step. Yields its steps' lengths, and the event that frees it."""
    resume = threading.Event()
    with watching(text_model.model, resume.wait) as lengths:
        try:
            yield lengths, resume
        finally:
            resume.set()


@pytest.fixture(scope="module")
def command(folder):
    """The process and the port of `unweight serve`."""
    options = ["--port", "0", "--resident", "huffman", "--threads", "1"]
    with subprocess.Popen(
        [sys.executable, "-m", "unweight", "serve", folder, *options],
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | {"UNWEIGHT_API_KEY": KEY + "\n"},
    ) as server:
        try:
            line = server.stderr.readline()
            yield server, int(re.fullmatch(r"Serving smol at http://127.0.0.1:(\d+)/v1\n", line)[1])
        finally:
            server.terminate()
    assert server.returncode == 0


@pytest.mark.slow
def test_the_command_streams_to_the_official_client(command):
    client = client_for(command[1])
    assert [model.id for model in client.models.list()] == ["smol"]
    options = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, usage = client.chat.completions.create(**FRANCE, **options)
    assert "Paris" in streamed(chunks) and len(chunks) > 5
    assert usage.usage.total_tokens > usage.usage.completion_tokens > 5
    assert fetch(command[1], BRIEF, authorization=None).status == 401


def filled(template, unit):
    return template % (unit * ((MAX_BODY_BYTES - len(template)) // len(unit.encode())))


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the peak of memory from /proc")
def test_what_cannot_fit_is_refused_in_little_memory(command):
    server, port = command
    process = Path(f"/proc/{server.pid}")

    def peak_bytes():
        return 1024 * int(re.search(r"VmHWM:\s*(\d+)", (process / "status").read_text())[1])

    one = '{"messages":[{"role":"user","content":"%s"}]}'
    many = '{"messages":[%s{"role":"user","content":""}]}'
    bodies = [filled(one, unit) for unit in ("word ", "a", "7", "日")]
    bodies += [filled(many, '{"role":"user","content":""},'), filled(many, "0,")]
    (process / "clear_refs").write_text("5")
    before = peak_bytes()
    with ThreadPoolExecutor(len(bodies)) as pool:
        responses = list(pool.map(lambda body: fetch(port, body.encode()), bodies))
    codes = [error_of(response, 400).code for response in responses]
    assert codes == [*["context_length_exceeded"] * 5, None]
    assert peak_bytes() - before < 150e6


def test_eight_clients_at_once(chat):
    capitals = {"Japan": "Tokyo", "Italy": "Rome", "Spain": "Madrid", "Egypt": "Cairo"}
    capitals |= {"Peru": "Lima", "Kenya": "Nairobi", "Norway": "Oslo", "Canada": "Ottawa"}

    def answer(country):
        stream, question = country < "K", ask(f"What is the capital of {country}?")
        reply = chat(model="smol", messages=question, max_tokens=8, stream=stream)
        return streamed(reply) if stream else reply.choices[0].message.content

    with ThreadPoolExecutor(8) as pool:
        for text, capital in zip(pool.map(answer, capitals), capitals.values(), strict=True):
            assert capital in text


def test_stops_limits_and_sampling(chat):
    (cut,) = chat(**FRANCE | {"max_tokens": 3}).choices
    assert (cut.message.content, cut.finish_reason) == ("The capital of", "length")
    (stopped,) = chat(**FRANCE, stop=["capital city", "", "nce is P"]).choices
    assert (stopped.message.content, stopped.finish_reason) == ("The capital of Fra", "stop")
    assert streamed(chat(**FRANCE, stop="nce is P", stream=True)) == "The capital of Fra"
    hot = FRANCE | {"temperature": 2, "max_tokens": 8, "frequency_penalty": 1}
    first, again, other = (chat(**hot, seed=seed).choices[0].message.content for seed in (1, 1, 2))
    assert first == again != other


def test_a_follow_up_pays_only_for_its_new_tokens(chat, text_model):
    first = chat(**FRANCE)
    reply = first.choices[0].message.model_dump()
    follow_up = ask("Thank you very much for that. And what is the capital of Italy, please?")
    with watching(text_model.model) as lengths:
        second = chat(**FRANCE | {"messages": [*FRANCE["messages"], reply, *follow_up]})
    usage = second.usage
    assert usage.prompt_tokens_details.cached_tokens == first.usage.total_tokens - 1
    assert sum(lengths) == usage.total_tokens - first.usage.total_tokens
    assert "Rome" in second.choices[0].message.content


def test_replies_have_each_field_that_the_specification_requires(port):
    Model.model_validate_json(fetch(port, path="/v1/models/smol").text, strict=True)
    whole = ChatCompletion.model_validate_json(fetch(port, BRIEF).text, strict=True)
    message = {"role": "assistant", "content": "The", "refusal": None}
    assert whole.to_dict()["choices"] == [
        {"index": 0, "message": message, "logprobs": None, "finish_reason": "length"}
    ]
    for wants in (False, True):
        response = fetch(port, BRIEF | {"stream": True, "stream_options": {"include_usage": wants}})
        assert response.headers["Content-Type"].startswith("text/event-stream")
        *events, end = re.findall(r"data: (.*)\n\n", response.text)
        chunks = [ChatCompletionChunk.model_validate_json(e, strict=True).to_dict() for e in events]
        assert end == "[DONE]" and len({(c["id"], c["created"]) for c in chunks}) == 1
        if wants:
            last = chunks.pop()
            assert last["choices"] == [] and last["usage"]["completion_tokens"] == 1
        assert {c.get("usage", "absent") for c in chunks} == {None if wants else "absent"}
        assert [(c["delta"], c["finish_reason"]) for chunk in chunks for c in chunk["choices"]] == [
            ({"role": "assistant", "content": ""}, None),
            ({"content": "The"}, None),
            ({}, "length"),
        ]


def test_each_form_of_a_request_is_accepted(port):
    nulls = "model stream stream_options temperature top_p seed stop n logprobs tools logit_bias"
    declined = {"role": "assistant", "content": [{"type": "refusal", "refusal": "No"}]}
    histories = [
        [{"role": "developer", "content": [{"type": "text", "text": "Hi"}], "name": "x"}, declined],
        [{"role": "assistant", "content": None, "refusal": "No"}, {"role": "assistant"}],
        [{"role": "assistant", "content": "", "tool_calls": []}, {"role": "tool", "content": []}],
    ]
    for change in (
        dict.fromkeys(nulls.split()),
        {"max_tokens": 10**30, "max_completion_tokens": 1, "temperature": "0.5", "seed": -1},
        {"tools": [], "logit_bias": {}, "n": 1, "stop": [], "user": "x", "novel": None},
        {"stream_options": {"include_usage": None}, "response_format": {"type": "text"}},
        *({"messages": history + FRANCE["messages"]} for history in histories),
    ):
        assert fetch(port, BRIEF | change).status == 200, change


IMAGE = {"type": "image_url", "image_url": {"url": "x"}}
BAD = [
    (404, {"model": "org/other"}, "model", "only the model 'smol'"),
    (400, {"messages": []}, "messages", "at least 1"),
    (400, {"messages": [{"role": "king", "content": ""}]}, "messages.0.role", "'user'"),
    (400, {"messages": ask(None)}, "messages.0", "content is required"),
    (400, {"messages": ask(7)}, "messages.0.content", "string"),
    (400, {"messages": ask("a " * 9000)}, "messages", "context is 8192"),
    (400, {"messages": ask("\ud800")}, "messages", "not UTF-8"),
    (400, {"temperature": -1}, "temperature", "equal to 0"),
    (400, {"temperature": float("nan")}, "temperature", "equal to"),
    (400, {"max_tokens": 0}, "max_tokens", "equal to 1"),
    (400, {"stop": "x" * 1001}, "stop", "1000"),
    (413, {"messages": ask("x" * MAX_BODY_BYTES)}, None, "the body is over"),
]


@pytest.mark.parametrize(
    ("change", "param", "feature"),
    [
        ({"n": 2}, "n", "several answers to one request"),
        ({"logprobs": True}, "logprobs", "log probabilities"),
        ({"logit_bias": {"7": 1}}, "logit_bias", "biases for tokens"),
        ({"tools": [{}]}, "tools", "tool calls"),
        ({"functions": [{}]}, "functions", "tool calls"),
        (
            {"messages": [{"role": "assistant", "tool_calls": [{}]}]},
            "messages.0.tool_calls",
            "tool calls",
        ),
        ({"messages": ask([IMAGE])}, "messages.0.content.0", "content other than text"),
        (
            {"response_format": {"type": "json_object"}},
            "response_format.type",
            "structured answers",
        ),
    ],
)
def test_what_is_not_supported_is_named_with_a_pointer_to_vllm(port, change, param, feature):
    error = error_of(fetch(port, FRANCE | change), 400)
    assert error.message.startswith(f"{param}: this server does not support {feature}")
    assert "vLLM" in error.message and (error.param, error.code) == (param, "unsupported_parameter")


def test_reasoning_has_its_own_field(tmp_path):
    with serving(load_text_model(save_reasoner(tmp_path))) as (_, port), client_for(port) as client:
        create = client.chat.completions.create
        first = create(model="smol", messages=ask("Hi"))
        message = first.choices[0].message
        assert (message.reasoning_content, message.content) == ("plan", "YES")
        chunks = list(create(model="smol", messages=ask("Hi"), stream=True))
        deltas = [chunk.choices[0].delta.to_dict() for chunk in chunks]
        assert "".join(delta.get("reasoning_content", "") for delta in deltas) == "plan"
        assert streamed(chunks) == "YES"
        second = create(model="smol", messages=[*ask("Hi"), message.to_dict(), *ask("Hi")])
        assert second.usage.prompt_tokens == len("/Hi;plan/YES;/Hi;:")


def test_bad_requests_get_a_4xx_that_says_why(port):
    cases = [(status, [FRANCE | change], param, cause) for status, change, param, cause in BAD]
    cases += [
        (400, ["{"], None, "Invalid JSON"),
        (400, ["[" * 100_000], None, "Invalid JSON"),
        (400, [b'"\xff"'], None, "Invalid JSON"),
        (400, ["[]"], None, "the body"),
        (404, ["{}", "/load_model"], None, "Not Found"),
        (405, [None], None, "Not Allowed"),
        (415, [FRANCE, CHAT, "text/plain"], None, "Content-Type"),
    ]
    for status, request, param, cause in cases:
        error = error_of(fetch(port, *request), status)
        assert cause in error.message and error.param == param
    assert error_of(fetch(port, path="/v1/models/other"), 404).code == "model_not_found"


def test_all_but_health_needs_the_key(port):
    for wrong in (None, "Bearer", f"Bearer {KEY[:-1]}", f"Bearer {KEY}x", f"Basic {KEY}", "é é"):
        for request in ([BRIEF], [None, "/v1/models"], [None, "/nowhere"]):
            response = fetch(port, *request, authorization=wrong)
            assert error_of(response, 401).code == "invalid_api_key"
            assert response.headers["WWW-Authenticate"] == "Bearer"
    assert fetch(port, path="/v1/models", authorization=f"bearer {KEY}").status == 200
    assert fetch(port, path="/health", authorization=None).status == 200


def test_a_full_queue_is_refused_while_health_answers(port, text_model, monkeypatch):
    monkeypatch.setattr(admission, "MAX_REQUESTS", 3)
    with pausing(text_model) as (lengths, resume), contextlib.ExitStack() as clients:
        first, leaver, last = (clients.enter_context(send(port, BRIEF)) for _ in range(3))
        wait_until(lambda: lengths and fetch(port, "{").status == 503)
        response = fetch(port, BRIEF)
        assert "queue is full" in error_of(response, 503).message
        assert int(response.headers["Retry-After"]) > 0
        assert json.loads(fetch(port, path="/health").text) == {"status": "ok"}
        leaver.close()
        wait_until(lambda: fetch(port, "{").status == 400)
        resume.set()
        assert first.getresponse().status == last.getresponse().status == 200


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("steps", [1, 5], ids=["prefill", "decode"])
def test_it_stops_within_a_step_when_the_client_leaves(
    port, text_model, monkeypatch, stream, steps
):
    monkeypatch.setattr(conversation, "PREFILL_TOKENS", 8)
    calls, generate, has_left = [], text_model.generate, threading.Event()
    words = "Count to 100." if steps > 1 else f"{stream} " * 100
    messages = [{"role": "system", "content": ""}, *ask(words)]

    def noting(*args):
        calls.append(args[-1])
        return generate(*args)

    def hold():
        if len(lengths) == steps:
            has_left.wait(120)

    monkeypatch.setattr(text_model, "generate", noting)
    with watching(text_model.model, hold) as lengths:
        with send(port, {"messages": messages, "stream": stream}):
            wait_until(lambda: len(lengths) == steps)
            with send(port, FRANCE | {"stream": True}) as waiter:  # It leaves before its turn.
                waiter.getresponse().close()
            fetch(port, "{")
        wait_until(calls[0])
        has_left.set()
        monkeypatch.setattr(text_model, "generate", lambda *_: 1 / 0)
        assert fetch(port, BRIEF).status == 500  # So the worker has moved on.
    assert len(lengths) == steps and lengths[-1] == (8 if steps == 1 else 1)
    assert len(calls) == 1


@pytest.mark.parametrize("method", ["generate", "encode_chat"])
def test_a_failure_is_a_500_and_the_server_goes_on(port, chat, text_model, monkeypatch, method):
    with monkeypatch.context() as patch:
        patch.setattr(text_model, method, lambda *_: 1 / 0)
        assert error_of(fetch(port, FRANCE), 500).type == "server_error"
        with pytest.raises(openai.APIError, match="the server's log says why"):
            streamed(chat(**FRANCE, stream=True))
    assert fetch(port, BRIEF).status == 200


def test_a_port_in_use(cli, folder, port):
    assert "Address already in use" in cli.error("serve", folder, "--port", port)
