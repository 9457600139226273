"""The engine runs only what it knows in full, and follows the model's present state."""

import contextlib
import copy
import gc
import pickle
import threading
import types
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama import modeling_llama as llama

import unweight
from unweight.integrations.transformers.decoder import native
from unweight.plans import Choice
from unweight.torch.backends import cpu
from unweight.torch.guard import snapshot

from engine_models import IDS, assert_native, assert_near, make, pair, prefill, step
from samples import flip_bit

pytestmark = pytest.mark.usefixtures("no_grad")

BIASES = IDS[:, None, None].expand(3, 1, 45, 45).bfloat16() / 100  # To add to the scores.


def assert_same_model(ours, dense, **options):
    """The layers round to BF16 at every step, so this is looser than `assert_near`."""
    actual, expected = (model(IDS, use_cache=False, **options).logits for model in (ours, dense))
    assert (actual - expected).norm() < 0.04 * expected.norm()


def double(module, args, output):
    return 2 * output


def ignore(*args):
    pass


def put(path, value):
    parent, _, name = path.rpartition(".")
    return lambda layers: setattr(layers.get_submodule(parent), name, copy.deepcopy(value))


class HalvingNorm(llama.LlamaRMSNorm):
    def forward(self, x):
        return super().forward(x) / 2


# Each with the words that must be in the reason.
OBSTACLES = {
    "o_proj has the forward hook double": lambda layers: layers[
        1
    ].self_attn.o_proj.register_forward_hook(double),
    "layers.0 has the forward hook": lambda layers: layers[0].register_forward_pre_hook(
        lambda _, args: 2 * args[0]
    ),
    "layers.1.mlp is a torch.nn.modules.activation.Tanh": put("1.mlp", torch.nn.Tanh()),
    "act_fn is a torch.nn.modules.activation.ReLU": put("1.mlp.act_fn", torch.nn.ReLU()),
    "HalvingNorm": put("0.input_layernorm.__class__", HalvingNorm),
    "has its own forward": put("0.mlp.up_proj.forward", lambda x: x.new_ones(*x.shape[:2], 104)),
    "is_causal = False": put("0.self_attn.is_causal", False),
    "layer_idx = 1": lambda layers: layers.pop(0),
    "self_attn is in training mode": lambda layers: layers[1].self_attn.train(),
    "eager attention": lambda layers: setattr(
        layers[0].self_attn.config, "_attn_implementation", "eager"
    ),
    "is not contiguous": lambda layers: setattr(
        weight := layers[0].input_layernorm.weight, "data", weight.data[:1].expand(96)
    ),
}


@pytest.mark.parametrize("reason", OBSTACLES)
def test_it_steps_aside_and_says_why(reason):
    ours, dense = pair()
    ours(IDS)
    for model in (ours, dense):
        OBSTACLES[reason](model.model.layers)
    assert_same_model(ours, dense)
    report = unweight.explain(ours)
    assert report.path == "layers" and reason in report.reason


def set_data(path, change):
    return lambda layers: setattr(p := layers.get_parameter(path), "data", change(p.detach()))


FOLLOWED = {
    "scaling": put("0.self_attn.scaling", 0.01),
    "epsilon": put("1.input_layernorm.variance_epsilon", 5.0),
    "a norm in place": lambda layers: layers[0].input_layernorm.weight.data.mul_(-1),
    "a norm's data": set_data("0.input_layernorm.weight", lambda w: w.flip(0)),
    "no bias": put("0.self_attn.v_proj.bias", None),
    "a weight in place": lambda layers: layers[0].mlp.up_proj.weight.data.mul_(-2),
    "a weight's data": set_data("0.self_attn.o_proj.weight", lambda w: w.flip(0)),
    "a copy into a weight": lambda layers: layers[0].mlp.up_proj.weight.copy_(
        layers[1].mlp.up_proj.weight
    ),
    "a state dict": lambda layers: layers[0].load_state_dict(layers[1].state_dict()),
    "a shared MLP": lambda layers: setattr(layers[0], "mlp", layers[1].mlp),
    "a trained weight": lambda layers: layers[0].mlp.down_proj.weight.requires_grad_().mul_(3),
    "a dropped layer": lambda layers: layers.pop(1),
    "shared memory": lambda layers: layers.share_memory()[0].input_layernorm.weight.mul_(2),
}


@pytest.mark.parametrize("change", FOLLOWED)
def test_it_follows_what_it_can_run(change):
    ours, dense = pair()
    before = ours(IDS).logits
    for model in (ours, dense):
        FOLLOWED[change](model.model.layers)
    assert_same_model(ours, dense)
    assert_native(ours)
    assert (ours(IDS).logits - before).norm() > 0.08 * before.norm()


@pytest.mark.parametrize(
    "change",
    [
        lambda decoder: decoder.norm.register_forward_hook(double),
        put("norm", torch.nn.Tanh()),
        put("norm.__class__", HalvingNorm),
        put("norm.variance_epsilon", 50.0),
        put("norm.forward", torch.neg),
        set_data("norm.weight", torch.neg),
    ],
)
def test_any_final_norm_leaves_the_layers_native(change):
    ours, dense = pair()
    ours(IDS)
    for model in (ours, dense):
        change(model.model)
    assert_same_model(ours, dense)
    assert_native(ours)


def test_a_final_norm_that_is_trained_gets_its_gradient():
    ours = pair()[0].requires_grad_(False)
    with torch.enable_grad():
        ours(IDS)
        assert_native(ours)
        ours.model.norm.requires_grad_()
        ours(IDS).logits.sum().backward()
    assert ours.model.norm.weight.grad.any()


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.slow
def test_a_compiled_step_continues_the_engines_cache():
    ours, dense = pair()
    cache = prefill(ours, IDS[:, :-1])
    logits = step(torch.compile(ours, backend="eager"), cache, IDS[:, -1:])
    assert_near(logits, dense(IDS).logits[:, -1:])
    ours(IDS)
    torch.compile(ours, backend="eager", fullgraph=True)(IDS, use_cache=False)
    assert "compiled" in unweight.explain(ours).reason


def halved(owner, name):
    original = getattr(owner, name)
    return mock.patch.object(owner, name, lambda *args, **kw: original(*args, **kw) / 2)


@contextlib.contextmanager
def flat_attention():
    sdpa = ALL_ATTENTION_FUNCTIONS["sdpa"]
    transformers.AttentionInterface.register("sdpa", lambda m, q, *a, **k: sdpa(m, 0 * q, *a, **k))
    try:
        yield
    finally:
        transformers.AttentionInterface.register("sdpa", sdpa)


@contextlib.contextmanager
def other_code():
    code, llama.rotate_half.__code__ = llama.rotate_half.__code__, (lambda x: x).__code__
    try:
        yield
    finally:
        llama.rotate_half.__code__ = code


PATCHES = {
    "LlamaRMSNorm.forward": lambda: halved(llama.LlamaRMSNorm, "forward"),
    "LlamaMLP.forward": lambda: halved(llama.LlamaMLP, "forward"),
    "LlamaDecoderLayer.forward": lambda: halved(llama.LlamaDecoderLayer, "forward"),
    "LlamaDecoderLayer.__call__": lambda: halved(llama.LlamaDecoderLayer, "__call__"),
    "rotate_half": lambda: halved(llama, "rotate_half"),
    "silu": lambda: halved(torch.nn.functional, "silu"),
    "rsqrt": lambda: halved(torch, "rsqrt"),
    "scaled_dot_product_attention": lambda: halved(
        torch.nn.functional, "scaled_dot_product_attention"
    ),
    "['sdpa']": flat_attention,
    "modeling_llama.rotate_half": other_code,
}


def test_a_kernel_that_is_swapped_in_for_a_function():
    ours, dense = pair()
    ours(IDS)
    if not hasattr(ours.model.layers[0].self_attn, "_kernel_funcs"):
        pytest.skip("this transformers keeps no modules for its functions")
    for model in (ours, dense):
        (function,) = model.model.layers[0].self_attn._kernel_funcs.values()
        function.forward = types.MethodType(lambda _, q, k, *rest: (q, k), function)
    assert_same_model(ours, dense)
    assert unweight.explain(ours).reason == "layers.0.self_attn has its own forward"


@pytest.mark.parametrize("name", PATCHES)
def test_a_patch_counts_for_as_long_as_it_lasts(name):
    older = pair()
    older[0](IDS)
    with PATCHES[name]():
        newer = pair()
        for ours, dense in (older, newer):
            assert_same_model(ours, dense)
            assert f"{name} is patched" in unweight.explain(ours).reason
    for ours, dense in (older, newer):
        assert_same_model(ours, dense)
        assert_native(ours)


@pytest.mark.parametrize(
    ("reason", "context", "options"),
    [
        ("output_hidden_states", contextlib.nullcontext, {"output_hidden_states": True}),
        ("is_causal", contextlib.nullcontext, {"is_causal": False}),
        ("mask is torch.bfloat16", contextlib.nullcontext, {"attention_mask": BIASES}),
        ("autograd", torch.enable_grad, {}),
        ("autocast", lambda: torch.autocast("cpu"), {}),
        ("mode", lambda: FlopCounterMode(display=False), {}),
        ("global", lambda: torch.nn.modules.module.register_module_forward_hook(ignore), {}),
    ],
)
def test_one_unusual_call_does_not_slow_the_next(reason, context, options):
    ours, dense = pair()[0], make()
    with context():
        assert_same_model(ours, dense, **options)
    assert reason in unweight.explain(ours).reason
    assert_same_model(ours, dense)
    assert_native(ours)


def test_hidden_states_are_recorded_once_each_time():
    ours, dense = pair()
    for _ in range(2):
        ours(IDS)
        actual, expected = (m(IDS, output_hidden_states=True).hidden_states for m in (ours, dense))
        assert_near(torch.stack(actual), torch.stack(expected), 0.9)


def test_explain_follows_a_model_that_is_decompressed():
    ours, _ = pair()
    ours(IDS)
    unweight.decompress_model(ours)(IDS)
    assert unweight.explain(ours).reason == "no layer is compressed"


def test_an_error_before_the_layers_is_raised_once():
    ours, _ = pair()
    hook = mock.Mock(side_effect=TimeoutError)
    with ours.model.embed_tokens.register_forward_hook(hook), pytest.raises(TimeoutError):
        ours(IDS)
    assert hook.call_count == 1


def test_fp32_and_back():
    ours, dense = pair()
    assert_same_model(ours.float(), dense)
    assert "float32" in unweight.explain(ours).reason
    assert_same_model(ours.bfloat16(), dense)
    assert_native(ours)


def test_exact_and_plans():
    exact = unweight.compress_model(make(), exact=True)
    assert torch.equal(exact(IDS).logits, make()(IDS).logits)
    assert "exact" in unweight.explain(exact).reason
    ours, dense = pair()
    for kernel, path in (("registers", "native"), ("panels", "native"), ("torch", "layers")):
        ours.model.layers[0].mlp.gate_proj.choices = ((IDS.numel(), Choice("direct", kernel)),)
        assert_same_model(ours, dense)
        assert unweight.explain(ours).path == path
    ours(IDS[:, :1])
    assert_native(ours)


def test_with_amx_torch_takes_the_prompt_and_we_take_the_tokens(monkeypatch):
    monkeypatch.setattr(cpu, "HAS_AMX", True)
    ours, dense = pair()
    cache = prefill(ours, IDS[:, :-1])
    assert "AMX" in unweight.explain(ours).reason
    assert_near(step(ours, cache, IDS[:, -1:]), dense(IDS).logits[:, -1:])
    assert_native(ours)


@pytest.mark.parametrize("family", ["llama", "qwen3_5_moe"])
def test_the_native_model_is_built_once(family):
    ours, _ = pair(family)
    with mock.patch.object(native, "NativeModel", wraps=native.NativeModel) as build:
        ours.generate(IDS, max_new_tokens=3)
        with torch.enable_grad():
            ours(IDS)
        ours.eval().generate(IDS[:1], max_new_tokens=3)
    assert build.call_count == 1


def test_a_hook_that_changes_its_module_costs_one_snapshot():
    ours, _ = pair()
    with ours.model.layers[1].register_forward_hook(lambda m, _, out: setattr(m, "last", out)):
        ours(IDS)
        with mock.patch.object(snapshot, "Snapshot", wraps=snapshot.Snapshot) as take:
            ours(IDS)
        assert not take.called and "layers.1 has the forward hook" in unweight.explain(ours).reason
    ours(IDS)
    assert_native(ours)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_has_an_engine_of_its_own(duplicate):
    ours, _ = pair("mixtral")
    expected = ours(IDS).logits
    twin = duplicate(ours)
    ours.model.layers[0].input_layernorm.weight.zero_()
    assert torch.equal(twin(IDS).logits, expected)
    assert_native(twin)


def test_a_model_is_freed_with_its_engine():
    ours, hooked = pair("mixtral")[0], pair()[0]
    hooked.model.layers[0].mlp.register_forward_hook(lambda *_, model=hooked: None)
    ours(IDS), hooked(IDS)
    weights = [weakref.ref(m.model.layers[0].self_attn.q_proj.packed) for m in (ours, hooked)]
    del ours, hooked
    assert weights[0]() is None
    gc.collect()
    assert weights[1]() is None


def test_memory_that_the_engine_reads_cannot_be_freed():
    ours, _ = pair("qwen3_5")
    cache = prefill(ours, IDS)
    for tensor in (ours.model.layers[0].input_layernorm.weight, cache.layers[0].conv_states[0]):
        with pytest.raises(RuntimeError, match="not resizable"):
            tensor.untyped_storage().resize_(0)


def test_eight_threads_make_the_first_call():
    original, _ = pair("qwen3_5_moe")
    expected, gate = original(IDS).logits, threading.Barrier(8)

    @torch.no_grad()
    def call(model):
        gate.wait()
        return torch.equal(model(IDS).logits, expected)

    with ThreadPoolExecutor(8) as pool:
        for _ in range(3):
            assert all(pool.map(call, [copy.deepcopy(original)] * 8))


def test_weights_are_replaced_while_threads_run():
    ours, _ = pair()
    expected, layer = ours(IDS).logits, ours.model.layers[0]
    with ThreadPoolExecutor(3) as pool:
        calls = [pool.submit(torch.no_grad()(ours), IDS) for _ in range(30)]
        while not all(call.done() for call in calls):
            layer.input_layernorm.weight.data = layer.input_layernorm.weight.clone()
            layer.mlp = copy.deepcopy(layer.mlp)
    assert all(torch.equal(call.result().logits, expected) for call in calls)


def test_a_damaged_expert_is_refused(cli, tmp_path):
    make("granitemoe").save_pretrained("source")
    cli("compress", "source", "--for", "inference", "-o", "bundle")
    experts = unweight.from_pretrained("bundle").model.layers[1].block_sparse_moe.experts
    container = tmp_path / "bundle" / "unweight-00001.safetensors"
    payload = experts.down_proj.packed.payloads[0].numpy().tobytes()
    flip_bit(container, container.read_bytes().index(payload) + 99)
    model = unweight.from_pretrained("bundle")
    with pytest.raises(unweight.UnweightError, match="fails its checksum") as raised:
        model(IDS)
    assert "_run_natively" in [entry.name for entry in raised.traceback]
