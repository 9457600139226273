"""The probe is sharp and quiet: it catches a changed transformers, and never a stock one."""

import ast
import copy
import inspect
import logging
import re
from contextlib import ExitStack, suppress
from unittest import mock

import pytest
import torch
import transformers
from transformers.models.llama import modeling_llama as llama

import unweight
from unweight import _native
from unweight.integrations.transformers.decoder import engine_probe
from unweight.integrations.transformers.families import FAMILIES
from unweight.torch.layers.experts import Experts

from engine_models import IDS, assert_native, assert_near, make, pair, prefill, step
from mutations import lines_run_by, mutants, planted, statement_of

pytestmark = pytest.mark.usefixtures("no_grad")

# Code that several families share, each with one family that runs it.
SHARED = {
    "gemma3": ("activations.py", "cache_utils.py"),
    "llama": ("activations.py", "cache_utils.py", "sdpa_attention.py"),
    "mixtral": ("moe.py",),
    "qwen3_5": ("cache_utils.py",),
}


def mlp_of(layer):
    return getattr(layer, "mlp", None) or layer.block_sparse_moe


def block_outputs(model, inputs):
    """What each mixer and each MLP adds to these inputs, in a prompt and then in a cached step."""
    added = []

    def run(is_muted):
        outputs, feed = [], iter(inputs)
        with ExitStack() as hooks:
            for layer in model.model.layers:
                pre_hook = layer.register_forward_pre_hook(lambda *_: next(feed).clone())
                hooks.enter_context(pre_hook)
                hooks.enter_context(layer.register_forward_hook(lambda *a: outputs.append(a[2])))
                if is_muted:
                    hooks.enter_context(mlp_of(layer).register_forward_hook(lambda *a: 0 * a[2]))
            two_steps(model)
        return outputs

    for x, mixed, whole in zip(inputs, run(True), run(False), strict=True):
        added += [mixed - x, whole - mixed]
    return added


def two_steps(model):
    return step(model, prefill(model, IDS[:, :6]), IDS[:, 6:7])


def layer_inputs(model):
    inputs = []
    with ExitStack() as hooks:
        for layer in model.model.layers:
            hooks.enter_context(layer.register_forward_pre_hook(lambda _, a: inputs.append(a[0])))
        two_steps(model)
    return inputs


def movement(after, before):
    """The most that any block has moved. The median leaves out a router's change of mind."""
    errors = ((a - b).norm(dim=-1) / b.norm(dim=-1) for a, b in zip(after, before, strict=True))
    return max(float(error.nan_to_num(1.0).median()) for error in errors)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_each_change_that_moves_a_block_is_caught(family, record_property):
    ours, dense = pair(family)
    inputs = layer_inputs(dense)
    stock = block_outputs(dense, inputs)
    files = (f"modeling_{family}.py", *SHARED.get(family, ()))
    # What is outside the layers runs as it is on the native path too.
    outside = ("Model.", "CausalLM.", "RotaryEmbedding.", "get_", "__init__", "apply_interleaved")
    functions = lines_run_by(
        lambda: two_steps(dense),
        lambda code: (
            code.co_filename.endswith(files)
            and not any(word in code.co_qualname for word in ("<", *outside))
        ),
    )
    caught, missed = 0, []
    for function, lines in functions.items():
        for old, new in mutants(function, lines):
            with planted(function, old, new):
                try:
                    moved = movement(block_outputs(dense, inputs), stock)
                except Exception:  # No release would make this change.
                    continue
                if moved <= 0.05:
                    continue
                model = copy.deepcopy(ours)
                with suppress(IndexError, RuntimeError):  # Some break the layer path's types.
                    model(IDS[:1, :2], use_cache=False)
                report = unweight.explain(model)
                if report.path == "native":
                    missed.append(f"{function.__qualname__}: {ast.unparse(old)} -> {new}")
                else:
                    assert re.search("probe|not SwiGLU", report.reason)
                    caught += 1
    record_property("caught", caught)
    assert not missed and caught >= 25, missed


def planted_in(function, start, new):
    function = inspect.unwrap(function)
    old = statement_of(function, start)
    return planted(function, old, new.format(old=ast.unparse(old)))


LAYER, ATTENTION = llama.LlamaDecoderLayer.forward, llama.LlamaAttention.forward
ROTATION = "query_states, key_states = apply"
CACHE = "(locals().get('cache') or locals().get('past_key_values'))"
# Each with the words that must be in the reason.
LATER_RELEASES = {
    "a weaker MLP": (LAYER, "hidden_states = self.mlp", "{old} * 0.94", "6% in the MLP"),
    "a weaker residual": (
        LAYER,
        "hidden_states = residual",
        "hidden_states = 0.97 * residual + hidden_states",
        "fails the probe",
    ),
    "a temperature far from the start": (
        ATTENTION,
        ROTATION,
        "{old}\nif kwargs['position_ids'].max() > 1024: query_states = 2 * query_states",
        "in attention",
    ),
    "a temperature by the cache's length": (
        ATTENTION,
        ROTATION,
        f"{{old}}\nif {CACHE} and {CACHE}.get_seq_length() > 1024: query_states = 2 * query_states",
        "in attention",
    ),
    "another decode step": (
        ATTENTION,
        "attn_output = self.o_proj",
        "{old} * (0.9 if input_shape[1] == 1 else 1)",
        "in attention",
    ),
    "a scale by depth": (
        ATTENTION,
        "attn_output = self.o_proj",
        "{old} / (1 + self.layer_idx)",
        "in attention",
    ),
    "another layout of the cache": (
        ATTENTION,
        ROTATION,
        "{old}; query_states, key_states = query_states.flip(-1), key_states.flip(-1)",
        "in the cache",
    ),
    "a step between layers": (
        llama.LlamaModel.forward,
        "hidden_states = decoder_layer",
        "{old}; hidden_states *= 0.5",
        "LlamaModel.forward does more",
    ),
    "a step before the final norm": (
        llama.LlamaModel.forward,
        "hidden_states = self.norm",
        "hidden_states = self.norm(hidden_states + inputs_embeds)",
        "LlamaModel.forward does more",
    ),
    "no final norm": (
        llama.LlamaModel.forward,
        "hidden_states = self.norm",
        "pass",
        "LlamaModel.forward does more",
    ),
    "a new argument": (
        llama.LlamaModel.forward,
        "hidden_states = decoder_layer",
        "{old}; kwargs['depth'] = 1",
        "given depth",
    ),
}


@pytest.mark.parametrize("name", LATER_RELEASES)
def test_a_later_release_takes_the_layer_path(name):
    *change, words = LATER_RELEASES[name]
    with planted_in(*change):
        ours, dense = pair()
        actual, expected = two_steps(ours), two_steps(dense)
    assert (actual - expected).norm() < 0.04 * expected.norm()
    report = unweight.explain(ours)
    assert report.path == "layers" and words in report.reason


def test_it_warns_once_and_probes_once(caplog):
    spy = mock.patch.object(engine_probe, "disagreement", wraps=engine_probe.disagreement)
    with planted_in(*LATER_RELEASES["a weaker MLP"][:3]), spy as probes:
        ours, _ = pair()
        ours.generate(IDS, max_new_tokens=3)
        ours.to("cpu").eval()(IDS)
    (warning,) = [r.message for r in caplog.records if r.levelno >= logging.WARNING]
    assert unweight.explain(ours).reason in warning and probes.call_count == 1


def test_a_final_norm_that_differs_is_left_to_torch():
    new = "{old} * (0.5 if self.variance_epsilon > 1e-4 else 1)"
    with planted_in(llama.LlamaRMSNorm.forward, "return", new):
        ours, dense = pair()
        ours.model.norm.variance_epsilon = dense.model.norm.variance_epsilon = 1e-3
        assert_near(ours(IDS).logits, dense(IDS).logits)
    assert_native(ours)


def test_each_kind_of_layer_is_probed_and_no_more():
    types = ["sliding_attention"] * 3 + ["full_attention"] * 3
    ours, _ = pair("gemma3", num_hidden_layers=6, layer_types=types)
    with mock.patch.object(engine_probe, "_compare", wraps=engine_probe._compare) as compare:
        ours(IDS)
    assert [call.args[1] for call in compare.call_args_list] == [1, 4]


def test_a_part_that_no_adapter_reads_is_refused():
    ours, _ = pair()
    ours.model.layers[0].self_attn.sinks = torch.nn.Parameter(torch.zeros(6))
    ours(IDS)
    assert "layers.0.self_attn has sinks" in unweight.explain(ours).reason


@pytest.mark.parametrize("family", ["llama", "qwen3_5_moe"])
def test_it_leaves_no_trace(family):
    ours, dense = pair(family)
    calls, state = [], torch.get_rng_state()
    for module in (ours.model, ours.model.embed_tokens, ours.model.rotary_emb, ours.model.norm):
        module.register_forward_hook(lambda module, *_: calls.append(module))
    cache = prefill(ours, IDS[:, :-1])
    assert_native(ours)
    assert len(calls) == len(set(calls)) == 4 and torch.equal(state, torch.get_rng_state())
    assert cache.get_seq_length() == 44
    assert_near(step(ours, cache, IDS[:, -1:]), dense(IDS).logits[:, -1:], 0.6)


def scale(words, factor):
    def change(model):
        for name, parameter in model.named_parameters():
            if any(word in name for word in words):
                parameter.data.mul_(factor)

    return change


def tie_experts(noise):
    def change(model):
        for layer in model.model.layers:
            weight = layer.mlp.gate.weight.data
            weight.copy_(weight[0] + noise * weight)

    return change


AWKWARD = {
    "a router of zeros": ("mixtral", scale(["mlp.gate."], 0)),
    "a router of equal rows": ("qwen3_5_moe", tie_experts(0)),
    "a router of nearly equal rows": ("mixtral", tie_experts(0.01)),
    "no output from attention": ("llama", scale(["o_proj"], 0)),
    "small outputs": ("llama", scale(["o_proj", "down_proj"], 1e-4)),
    "huge biases of keys and queries": ("qwen2", scale(["q_proj.bias", "k_proj.bias"], 300)),
    "huge scores": ("qwen3", scale(["q_norm", "k_norm"], 8)),
    "a weight that is not a number": ("llama", scale(["up_proj"], torch.nan)),
}


@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_weights_raise_no_alarm(isa, name):
    family, change = AWKWARD[name]
    change(model := make(family))
    unweight.compress_model(model)(IDS[:1, :2])
    assert_native(model)


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm", "batched_mm"])
def test_experts_that_differ_are_decoded_for_their_own_code(implementation, caplog):
    ours, dense = pair("mixtral", experts_implementation=implementation)
    stock = copy.deepcopy(ours)
    stock(IDS)
    assert_native(stock)
    function = getattr(transformers.integrations.moe, f"{implementation}_experts_forward", None)
    with planted_in(
        function or type(dense.model.layers[0].mlp.experts).forward, "return", "{old} / 2"
    ):
        actual, expected = ours(IDS).logits, dense(IDS).logits
        assert not any(m.fusable() for m in ours.modules() if isinstance(m, Experts))
    assert (actual - expected).norm(dim=-1).median() < 0.04 * expected.norm(dim=-1).median()
    words = "MixtralExperts is not fused: in a probe, its own forward differs"
    assert words in unweight.explain(ours).reason and caplog.text.count(words) == 1


def test_it_logs_nothing(caplog, monkeypatch):
    ours, _ = pair("qwen3_5")
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    logging.Logger.warning_once.cache_clear()
    caplog.clear()
    ours(IDS)
    assert not caplog.records


@pytest.mark.parametrize(
    ("name", "value"),
    [("is_interleaved", True), ("is_concatenated", False), ("scales", torch.nn.Identity())],
)
def test_experts_with_anything_unknown_are_not_fused(name, value):
    ours, _ = pair("mixtral")
    setattr(ours.model.layers[1].mlp.experts, name, value)
    ours(IDS)
    reason = unweight.explain(ours).reason
    assert reason.startswith("layers.1.mlp.experts") and reason.endswith(name)


@pytest.mark.slow
def test_a_trained_model_raises_no_alarm(real_model):
    model = unweight.from_pretrained(real_model)
    try:
        for isa in _native.available_isas():
            _native.use_isa(isa)
            twin = copy.deepcopy(model)
            twin(IDS[:1, :2])
            assert_native(twin)
    finally:
        _native.use_isa(_native.available_isas()[0])
