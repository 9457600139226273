"""Who may use the server. Every request goes to loopback, whatever host it names."""

from unittest import mock

import pytest
from chat_server import KEY, ask, error_of, fetch, serving

from unweight.integrations.transformers.text.generation import TextModel
from unweight.serve import run

from chat_models import tiny_model, tiny_tokenizer

LOOPBACK = "localhost LocalHost.:80 app.localhost:1 127.0.0.1 127.8.0.1:80 [::1] [::1]:80 box:80"
OTHERS = "other.example localhost.example 127.0.0.1.example:80 notlocalhost 0.0.0.0:80 [::] box.x"


@pytest.fixture(scope="module")
def text_model():
    return TextModel(tiny_model(), tiny_tokenizer())


def test_with_no_key_a_loopback_server_answers_only_to_loopback_names(text_model):
    with serving(text_model, access=(None, "Box")) as (_, port):
        for host in LOOPBACK.split():
            assert fetch(port, path="/v1/models", host=host).status == 200, host
        for host in OTHERS.split():
            for request in ([{"messages": ask("Hi")}], [None, "/v1/models"], [None, "/health"]):
                assert error_of(fetch(port, *request, host=host), 403).code == "invalid_host"


@pytest.mark.parametrize("access", [(KEY,), (None, None)], ids=["a key", "not on loopback"])
def test_other_servers_answer_to_any_name(text_model, access):
    with serving(text_model, access=access) as (_, port):
        assert fetch(port, path="/v1/models", host="other.example").status == 200


@pytest.mark.parametrize("value", ["", " \n"])
def test_an_empty_key_or_host_is_wrong_usage(cli, monkeypatch, value):
    monkeypatch.setattr(run, "listen", lambda *_, **__: pytest.fail("it would listen"))
    for flag in ("--api-key", "--host"):
        assert "is empty" in cli("serve", "smol", flag, value, status=2).stderr
    monkeypatch.setenv("UNWEIGHT_API_KEY", value)
    assert "is empty" in cli("serve", "smol", status=2).stderr


@pytest.mark.parametrize(
    ("address", "key", "warns", "loopback_name"),
    [
        ("0.0.0.0", None, True, None),
        ("0.0.0.0", KEY, False, None),
        ("::", None, True, None),
        ("::1", None, False, "a-name"),
    ],
)
def test_the_bound_address_decides(caplog, address, key, warns, loopback_name):
    with mock.patch("socket.create_server") as create:  # Nothing is really bound.
        create.return_value.getsockname.return_value = (address, 8000)
        listener = run.listen("a-name", 8000, bool(key))
    assert ("set --api-key" in caplog.text) == warns
    with mock.patch.object(run, "Server"), mock.patch.object(run, "ChatServer") as chat_server:
        run.run_server(listener, None, "smol", key, "a-name")
    chat_server.assert_called_once_with(None, "smol", key, loopback_name)
