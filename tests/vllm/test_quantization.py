import re
import weakref

import pytest
import torch
from vllm.model_executor.layers.linear import MergedColumnParallelLinear
from vllm.model_executor.models import llama as llama_source

from unweight import UnweightError
from unweight.integrations.vllm import packing
from unweight.torch.weight import ops

from engines import (
    PACKED,
    assert_agree,
    edited,
    engine,
    model_of,
    packed_names,
    scores,
    stock_scores,
    tiny_model,
    weights_of,
)


def assert_same_weights(found, expected):
    assert found.keys() == expected.keys()
    assert all(torch.equal(found[name], expected[name]) for name in expected)


@pytest.mark.parametrize("family", ["llama", "moe"])
def test_every_matrix_is_packed_bit_for_bit_and_agrees(request, family):
    folder = request.getfixturevalue(family)
    with engine(folder) as llm:
        weights, expected = weights_of(llm), scores(llm)
    with engine(folder, **PACKED) as llm:
        assert_agree(scores(llm), expected)
        assert_same_weights(weights_of(llm), weights)
        matrices = {name for name, w in weights.items() if w.ndim > 1 and ".gate." not in name}
        assert packed_names(llm) == matrices
        model = model_of(llm)
        assert (model.lm_head.weight is model.model.embed_tokens.weight) == (family == "moe")


def test_one_layer_is_dense_at_a_time(llama, monkeypatch):
    copies, alive = [], []
    host_twin = packing._host_twin

    def counted(form):
        dense = host_twin(form)
        copies.append(weakref.ref(dense.untyped_storage()))
        alive.append(sum(copy() is not None for copy in copies))
        return dense

    monkeypatch.setattr(packing, "_host_twin", counted)
    with engine(llama, **PACKED):
        # In order of name, o_proj comes between k_proj and q_proj.
        assert len(copies) == 8 and max(alive) <= 2
        assert not any(copy() for copy in copies)


def test_shared_experts(tmp_path):
    sizes = {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 128}
    folder = tiny_model(tmp_path, "qwen2_moe", num_experts=4, num_experts_per_tok=2, **sizes)
    expected = stock_scores(folder)
    with engine(folder, **PACKED) as llm:
        assert_agree(scores(llm), expected)
        assert any(re.search("shared_expert.*down_proj", name) for name in packed_names(llm))


def test_experts_that_no_grouped_kernel_takes_go_to_vllms(moe, moe_scores, monkeypatch):
    """vLLM's kernel is in Triton, so this checks what it is given."""
    from vllm_cpu_stand_ins import cpu_fused_moe

    calls = []

    def fused_experts(x, gate_up, down, weights, chosen, *, global_num_experts, expert_map):
        assert 0 <= chosen.min() <= chosen.max() < global_num_experts == len(expert_map)
        calls.append(torch.empty_like(x))
        local = expert_map[chosen]
        cpu_fused_moe(calls[-1], x, gate_up, down, None, None, weights, local, False, "silu", "")
        return calls[-1]

    module = "vllm.model_executor.layers.fused_moe.fused_moe"
    monkeypatch.setattr(f"{module}.fused_experts", fused_experts)
    monkeypatch.setattr("unweight.torch.backends.cpu.experts", lambda *arguments: None)
    with engine(moe, **PACKED) as llm:
        assert_agree(scores(llm), moe_scores)
    assert calls


def test_a_model_that_transformers_implements(tmp_path):
    # vLLM changes transformers' class for good, so this is a family that no other test builds.
    model = tiny_model(tmp_path / "model", "qwen2")
    expected = stock_scores(model)
    with engine(model, model_impl="transformers", **PACKED) as llm:
        assert_agree(scores(llm), expected)
        assert any("down_proj" in name for name in packed_names(llm))


def test_a_linear_with_its_own_forward_stays_dense(mistral, mistral_scores, monkeypatch):
    """As DeepSeek's has, which hands the weight to an operator of vLLM's."""

    class OwnKernel(MergedColumnParallelLinear):
        def forward(self, x):
            return x @ self.weight.T, None

    monkeypatch.setattr(llama_source, "MergedColumnParallelLinear", OwnKernel)
    with engine(mistral, **PACKED) as llm:
        assert {name.split(".")[-2] for name in packed_names(llm)} == {
            *("embed_tokens", "qkv_proj", "o_proj", "down_proj", "lm_head")
        }
        assert_agree(scores(llm), mistral_scores)


def test_a_weight_that_each_step_reads_is_decoded_once(mistral, mistral_scores, monkeypatch):
    def forward(mlp, x):
        return mlp.act_fn(mlp.gate_up_proj(x)[0]) @ mlp.down_proj.weight.T

    decoded, decode = [], ops.decode
    monkeypatch.setattr(llama_source.LlamaMLP, "forward", forward)
    monkeypatch.setattr(ops, "decode", lambda packed: decoded.append(packed) or decode(packed))
    with engine(mistral, **PACKED) as llm:
        for _ in range(2):
            assert_agree(scores(llm), mistral_scores)
        assert len(decoded) == 2 and len(packed_names(llm)) == 8


def test_a_head_of_another_type_stays_dense(llama, llama_scores):
    with engine(llama, hf_overrides={"head_dtype": "float32"}, **PACKED) as llm:
        assert_agree(scores(llm), llama_scores)
        assert packed_names(llm) and "lm_head.weight" not in packed_names(llm)


def test_fp32_that_holds_bf16_values_is_taken(llama, llama_scores, tmp_path):
    wide = edited(llama, tmp_path / "wide", lambda t: t.update({n: t[n].float() for n in t}))
    with engine(wide, **PACKED) as llm:
        assert_agree(scores(llm), llama_scores)


def test_a_reload_is_refused_and_leaves_the_model_as_it_was(llama):
    with engine(llama, **PACKED) as llm:
        before, names = scores(llm), packed_names(llm)
        with pytest.raises(UnweightError, match="cannot replace the weights of a running model"):
            llm.collective_rpc("reload_weights")
        shapes = {"model.norm.weight": (128,), "lm_head.weight": (512, 128)}
        update = [(name, torch.zeros(size, dtype=torch.bfloat16)) for name, size in shapes.items()]
        arguments = {"weights_iterator": update, "is_checkpoint_format": False}
        with pytest.raises(UnweightError, match="cannot replace the weights of a running model"):
            llm.collective_rpc("reload_weights", kwargs=arguments)
        with pytest.raises(UnweightError, match="cannot replace the weights of a running model"):
            model_of(llm).load_weights(update)
        assert torch.equal(scores(llm), before) and packed_names(llm) == names
