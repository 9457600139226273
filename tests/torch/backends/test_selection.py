"""Which backend a device gets. The CPU stands for the GPU."""

from types import SimpleNamespace

import pytest
import torch

import unweight
from unweight import system
from unweight.errors import UnweightError
from unweight.torch import backends
from unweight.torch.backends import cuda, selection, stock
from unweight.torch.loading.device_map import DeviceMap, one_device

from conformance import assert_close
from samples import with_outliers
from tensors import dense_linear, normal

pytestmark = pytest.mark.usefixtures("fresh_choice")


@pytest.fixture
def broken_kernels(monkeypatch):
    def install(error):
        def fail(device):
            raise error

        monkeypatch.setattr(system, "RUNS_GPUS", True)
        monkeypatch.setitem(backends.BACKENDS, "cpu", cuda)
        monkeypatch.setattr(cuda, "launcher_and_stream", fail)

    return install


def compressed():
    return unweight.Linear.from_linear(dense_linear(with_outliers(20, 64)))


@pytest.mark.parametrize("error", [UnweightError("no backend can run"), OSError("no libnvrtc")])
def test_kernels_that_cannot_run_cost_only_speed(broken_kernels, caplog, error):
    broken_kernels(error)
    layers, x = [compressed(), compressed()], normal(2, 64)
    assert_close(layers[1](x), x.double() @ layers[0].weight.double().T)
    (warning,) = caplog.messages
    assert "stock operators, which is slower" in warning and str(error) in warning
    assert unweight.explain(layers[0]).backend == "stock"
    assert not backends.runs_on(torch.device("cpu"), cuda)


@pytest.mark.parametrize(
    ("forced", "message"),
    [("hopper", "a fault"), ("fast", "expected hopper, triton, ")],
)
def test_a_forced_backend_never_gives_way(broken_kernels, monkeypatch, forced, message):
    broken_kernels(UnweightError("a fault"))
    monkeypatch.setenv("UNWEIGHT_BACKEND", forced)
    with pytest.raises(UnweightError, match=message):
        compressed()


def test_stock_operators_can_be_forced_but_not_on_the_cpu(broken_kernels, monkeypatch, caplog):
    monkeypatch.setenv("UNWEIGHT_BACKEND", "stock")
    assert unweight.explain(compressed()).backend == "cpu"
    broken_kernels(SystemExit("the kernels were started"))
    assert unweight.explain(compressed()).backend == "stock" and not caplog.messages


@pytest.mark.parametrize(
    ("operator", "wrong", "message"),
    [
        ("__rshift__", lambda x, bits: x // 2 ** (bits + 1), "decoding gives wrong weights"),
        ("clamp_", lambda x, *limits: x.take(x), "IndexError"),
        ("index_select", lambda x, axis, rows: x[rows * 0], "a look-up gives wrong weights"),
        (
            "chunk",
            lambda x, count, axis: x.tensor_split(count, axis)[::-1],
            "sum of experts is wrong",
        ),
    ],
)
def test_wrong_operators_are_noticed(stock_cpu, monkeypatch, operator, wrong, message):
    right = getattr(torch.Tensor, operator)

    def planted(x, *args):  # Only in the backend, and not in packing or in the expected values.
        is_hit = x.dtype in (torch.int32, torch.int64) or (operator == "chunk" and args[-1] == -1)
        return (wrong if is_hit and x.dtype is not torch.float32 else right)(x, *args)

    monkeypatch.setattr(torch.Tensor, operator, planted)
    with pytest.raises(UnweightError, match=f"stock backend fails its self-check .*{message}"):
        compressed()


def test_the_self_check_passes_under_any_setting_of_the_caller(stock_cpu):
    state = torch.random.get_rng_state()
    with torch.device("meta"), torch.autocast("cpu", torch.float16), torch.inference_mode():
        assert backends.backend_for(stock_cpu) is stock
    assert torch.equal(state, torch.random.get_rng_state())


@pytest.fixture
def card(monkeypatch):
    """torch finds one card, with 100 MiB free of 120 GiB."""
    card = SimpleNamespace(capability=(9, 0), total_memory=120 << 30, is_integrated=0)
    for name, value in {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "mem_get_info": lambda _: (100 << 20, card.total_memory),
        "memory_allocated": lambda _: 0,
        "get_device_capability": lambda _: card.capability,
        "get_device_properties": lambda _: card,
    }.items():
        monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.setattr(torch.mps, "is_available", lambda: False)
    monkeypatch.setattr(system, "RUNS_GPUS", True)
    return card


@pytest.mark.parametrize("kind", ["AMD", "Linux", "Ampere", None])
def test_auto_takes_a_card_only_if_we_have_kernels_for_it(card, monkeypatch, kind):
    card.capability = (7, 5) if kind == "Ampere" else (8, 0)
    monkeypatch.setattr(torch.version, "hip", "7.0" if kind == "AMD" else None)
    monkeypatch.setattr(system, "RUNS_GPUS", kind != "Linux")
    assert one_device("auto").type == ("cpu" if kind else "cuda")
    assert one_device("cuda").type == "cuda"
    if kind:
        assert kind in selection._obstacle(cuda, torch.device("cuda", 0))


@pytest.mark.parametrize("is_integrated", [0, 1])
def test_the_page_cache_does_not_count_against_unified_memory(card, is_integrated):
    card.is_integrated = is_integrated
    model = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096, device="meta") for _ in range(4)))
    devices = [device.type for device in DeviceMap(model, "auto", None, {}).devices.values()]
    assert devices == (["cuda"] * 4 if is_integrated else ["cuda", "cpu", "cpu", "cpu"])
