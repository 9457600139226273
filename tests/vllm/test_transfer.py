"""Updates to a running engine, which must then equal one that was started on those weights."""

import contextlib
import json
import re
import shutil
from pathlib import Path
from unittest import mock

import httpx
import pytest
import torch
import vllm
from vllm.model_executor.models.mistral import MistralModel
from vllm.v1.worker.gpu_worker import Worker
from vllm_cpu_stand_ins import cpu_fused_moe

from unweight import UnweightError
from unweight.checkpoint import hub
from unweight.integrations.vllm import payloads, worker
from unweight.integrations.vllm import update as writing
from unweight.torch.weight.parameter import packed_of

from engines import (
    PACKED,
    PROMPTS,
    TRANSFER,
    Trainer,
    engine,
    model_of,
    next_token_scores,
    packed_names,
    scores,
    served_scores,
    server,
    stock_scores,
    tiny_model,
    update,
)
from samples import REAL_MODEL, flip_bit

KINDS = pytest.mark.parametrize("options", [{}, PACKED], ids=["dense", "packed"])
LAYER = "model.layers.1."


def memory(llm):
    """What holds each weight: a dense one's address, or a packed one's bytes."""
    return {name: packed_of(p) or p.data_ptr() for name, p in model_of(llm).named_parameters()}


@KINDS
@pytest.mark.parametrize(
    "family, part, repacked",
    [
        ("llama", "k_proj.weight", "self_attn.qkv_proj.weight"),
        ("moe", "output_linear|down_proj", "w2_weight"),
    ],
)
def test_several_updates(request, tmp_path, family, part, repacked, options):
    trainer = Trainer(request.getfixturevalue(family), tmp_path)
    with engine(trainer.model, **TRANSFER, **options) as llm:
        llm.init_weight_transfer_engine({"init_info": {}})
        first, packed = scores(llm), packed_names(llm)
        update(llm, trainer.step())
        trainer.step("embed")  # It is missed.
        update(llm, trainer.step("norm|bias"))
        before = memory(llm)
        update(llm, trainer.step(f"{LAYER}.*({part})"))
        moved = [name for name, now in memory(llm).items() if now != before[name]]
        assert len(moved) == bool(options) and packed_names(llm) == packed
        assert all(name.startswith(LAYER) and name.endswith(repacked) for name in moved)
        found = scores(llm)
    assert torch.equal(found, trainer.fresh_scores(**options))
    assert (found - first).abs().mean() > 0.05


def addresses(llm):
    packed = filter(None, map(packed_of, model_of(llm).parameters()))
    return [payload.data_ptr() for weight in packed for payload in weight.payloads]


def discard(model):
    """What sleep at level 2 does to a GPU's weights."""
    for weight in model.parameters():
        for memory in packed.payloads if (packed := packed_of(weight)) else [weight.data]:
            memory.view(torch.uint8).random_()


@KINDS
@pytest.mark.parametrize("family", ["llama", "moe"])
def test_an_update_restores_weights_that_were_wiped(request, tmp_path, family, options):
    trainer = Trainer(request.getfixturevalue(family), tmp_path)
    with engine(trainer.model, **TRANSFER, **options) as llm:
        places = addresses(llm)
        update(llm, path := trainer.step())
        expected = scores(llm), llm.collective_rpc("compute_weight_checksums")
        for wipe in (lambda: llm.collective_rpc("reset_weights"), lambda: llm.apply_model(discard)):
            wipe()
            assert llm.collective_rpc("compute_weight_checksums") != expected[1]
            update(llm, path)
            assert llm.collective_rpc("compute_weight_checksums") == expected[1]
            assert torch.equal(scores(llm), expected[0])
        assert addresses(llm) == places  # So there is no second copy, outside vLLM's pool.


def tensors_of(llm):
    """All that the layers hold, with what they derive from their weights."""
    return {
        f"{path}.{name}": value.clone()
        for path, layer in model_of(llm).named_modules()
        for name, value in (vars(layer) | layer._parameters | layer._buffers).items()
        if isinstance(value, torch.Tensor) and name != "kv_cache"
    }


@KINDS
def test_what_attention_derives_from_weights_follows_them(tmp_path, options):
    """The stand-ins cannot run latent attention, so its tensors are compared."""
    sizes = {"num_key_value_heads": 4, "q_lora_rank": 64, "moe_intermediate_size": 64}
    routing = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
    trainer = Trainer(tiny_model(tmp_path / "model", "deepseek_v2", **sizes, **routing), tmp_path)
    path, options = trainer.step(), options | {"kernel_config": {"enable_jit_warmup": False}}
    with engine(trainer.saved(), **options) as llm:
        expected = tensors_of(llm)
    with engine(trainer.model, **TRANSFER, **options) as llm:
        llm.collective_rpc("reset_weights")
        update(llm, path)
        found = tensors_of(llm)
    assert any("W_UK" in name for name in expected)
    assert not [name for name in expected if not torch.equal(found[name], expected[name])]


def test_a_layer_that_outgrows_its_room_moves_within_the_pool(llama, tmp_path, monkeypatch):
    trainer, allocator = Trainer(llama, tmp_path), mock.MagicMock()
    monkeypatch.setattr(payloads, "get_mem_allocator_instance", lambda: allocator)
    trainer.tensors[f"{LAYER}mlp.down_proj.weight"] *= 2.0 ** -torch.randint(40, (128, 256))
    with engine(llama, **TRANSFER, **PACKED) as llm:
        before = addresses(llm)
        llm.model_config.enable_cumem_allocator = True  # A CPU engine would not start with it.
        update(llm, trainer.send_with({}))
        assert len(set(addresses(llm)) - set(before)) == 1
        allocator.use_memory_pool.assert_called_once_with("weights")
        found = scores(llm)
    assert torch.equal(found, trainer.fresh_scores(**PACKED))


@pytest.mark.parametrize(
    "options, level",
    [
        (PACKED, 1),
        (PACKED | TRANSFER, 2),
        (PACKED | TRANSFER | {"sleep_preserve_parameter_names": ["*.embed_tokens.*"]}, 1),
        ({}, 2),
    ],
)
def test_sleep_discards_only_weights_that_can_come_back(llama, options, level):
    """A CPU's worker does not sleep, so the GPU's method is called on it."""
    sleep = mock.Mock()
    stock = {"sleep": sleep, "reload_weights": None, "_discardable_parameters": None}
    with engine(llama, **options) as llm, mock.patch.multiple(Worker, create=True, **stock):
        worker.guard_packed_weights.__wrapped__()
        llm.collective_rpc(lambda one: Worker.sleep(one, level=2))
    assert sleep.call_args.args[1:] == (level,)


@pytest.mark.skipif(
    not hasattr(Worker, "_discardable_parameters"), reason="vLLM 0.32 discards all weights' memory"
)
def test_sleep_keeps_no_copy_of_what_an_update_restores(llama):
    with engine(llama, **TRANSFER, **PACKED) as llm:
        (discarded,) = llm.collective_rpc(lambda one: one._discardable_parameters(one.get_model()))
        assert addresses(llm) and discarded.issuperset(addresses(llm))


@KINDS
def test_the_host_holds_one_copy(llama, tmp_path, options):
    def places(one):
        replica = one.weight_transfer_engine._replica
        return {name: replica.view(name).data_ptr() for name in replica.versions}

    trainer = Trainer(llama, tmp_path)
    with engine(llama, **TRANSFER, **options) as llm:
        update(llm, trainer.step())
        before = llm.collective_rpc(places)
        update(llm, trainer.step())
        assert llm.collective_rpc(places) == before


def test_a_failure_after_writing_began_says_so(llama, tmp_path):
    trainer = Trainer(llama, tmp_path)
    with engine(llama, **TRANSFER, **PACKED) as llm:
        update(llm, first := trainer.step())
        before = scores(llm)
        failing = mock.patch.object(writing, "_derive", side_effect=UnweightError("no memory"))
        with failing, pytest.raises(RuntimeError, match=r"began \(no memory\).* mix") as caught:
            update(llm, trainer.step())
        assert not isinstance(caught.value, UnweightError)
        update(llm, first)
        assert torch.equal(scores(llm), before)


@KINDS
def test_a_refused_update_changes_nothing(llama, tmp_path, options):
    trainer = Trainer(llama, tmp_path)
    gate, norm = f"{LAYER}mlp.gate_proj.weight", "model.norm.weight"
    faults = {
        "lacks part of model.layers.1.mlp.gate_up_proj.weight": {gate: None},
        f"lacks {norm}": {norm: None},
        f"{gate} does not fit this model: it is too large": {
            gate: trainer.tensors[gate].repeat(2, 1)
        },
        f"{gate} does not fit": {gate: trainer.tensors[gate][:100]},
        f"{norm} does not fit": {norm: torch.ones(5, dtype=torch.bfloat16)},
        "model.other does not fit": {"model.other": torch.ones(1)},
        "would round to bfloat16; send it as bfloat16": {norm: torch.rand(128)},
    }
    with engine(llama, **TRANSFER, **options) as llm:
        update(llm, trainer.step())
        before = scores(llm)

        def assert_refused(path, cause):
            with pytest.raises(UnweightError) as caught:
                update(llm, path)
            (line,) = str(caught.value).splitlines()
            assert line.startswith(str(path)) and cause in line
            assert torch.equal(scores(llm), before)

        damaged = shutil.copytree(trainer.step(), tmp_path / "steps" / "damaged")
        flip_bit(damaged / "unweight-00001.safetensors", 500)
        assert_refused(damaged, "fails its checksum")
        for cause, changes in faults.items():
            assert_refused(trainer.send_with(changes), cause)
        llm.start_weight_update()
        with pytest.raises(UnweightError, match="update_info: must be"):
            llm.update_weights({"update_info": {"file": "x"}})
        # This differs in little from the last that was received, and in all from the engine's.
        update(llm, trainer.step("norm"))
        found = scores(llm)
    assert torch.equal(found, trainer.fresh_scores(**options))


@KINDS
def test_a_tied_head_may_be_sent_but_may_not_differ(tmp_path, options):
    trainer = Trainer(tiny_model(tmp_path / "model", "llama", tie_word_embeddings=True), tmp_path)
    embedding = trainer.tensors["model.embed_tokens.weight"]
    with engine(trainer.model, **TRANSFER, **options) as llm:
        trainer.step()
        update(llm, trainer.send_with({"lm_head.weight": embedding.clone()}))
        with pytest.raises(UnweightError, match="are tied in this engine"):
            update(llm, trainer.send_with({"lm_head.weight": embedding + 1}))
        found = scores(llm)
    assert torch.equal(found, trainer.fresh_scores(**options))


def test_dense_experts_are_put_in_their_kernels_form_again(moe, tmp_path, monkeypatch):
    def run(out, x, gate_up, down, *rest):
        cpu_fused_moe(out, x, gate_up.flip(1), down.flip(1), *rest)

    trainer = Trainer(moe, tmp_path)
    path, expected = trainer.step(), trainer.fresh_scores()
    monkeypatch.setattr(
        torch.ops._C, "prepack_moe_weight", lambda w, out, isa: out.copy_(w.flip(1))
    )
    monkeypatch.setattr(torch.ops._C, "cpu_fused_moe", run)
    with engine(moe, **TRANSFER) as llm:
        update(llm, path)
        assert torch.equal(scores(llm), expected)


def test_a_model_that_loads_in_its_own_way(mistral, tmp_path, monkeypatch):
    """A plain copy is replayed. What cannot be is refused."""
    trainer, stock = Trainer(mistral, tmp_path), MistralModel.load_weights

    def loading(write):
        def load_weights(model, weights):
            weights = dict(weights)
            write(model, weights.pop("norm.weight"))
            return stock(model, weights.items()) | {"norm.weight"}

        return load_weights

    def derive(model, values):
        model.scale = 2 * model.norm.weight.data.copy_(values)

    with engine(mistral, enable_lora=True, **TRANSFER, **PACKED) as llm:
        for write, cause in {
            derive: "makes tensors of its own",
            lambda model, values: model.norm.weight.data.add_(values): "cannot be replayed",
        }.items():
            monkeypatch.setattr(MistralModel, "load_weights", loading(write))
            with pytest.raises(UnweightError, match=cause):
                update(llm, trainer.step())
        assert not hasattr(model_of(llm).model, "scale")
        copy = loading(lambda model, values: model.norm.weight.data.copy_(values))
        monkeypatch.setattr(MistralModel, "load_weights", copy)
        update(llm, trainer.step())
        found = next_token_scores(llm)
    monkeypatch.undo()
    with engine(trainer.saved(), enable_lora=True, **PACKED) as llm:
        assert torch.equal(found, next_token_scores(llm))


def test_served(llama, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_SERVER_DEV_MODE", "1")
    trainer, prompt = Trainer(llama, tmp_path), PROMPTS[0]
    flags = {"weight_transfer_config": json.dumps({"backend": "unweight"}), **PACKED}
    flags |= {"tokenizer": hub.locate(REAL_MODEL).path}
    with server(llama, flags, tmp_path) as client:

        def post(route, **body):
            return httpx.post(f"{client.base_url.join('/')}{route}", json=body, timeout=60)

        assert post("init_weight_transfer_engine", init_info={}).is_success
        for path in (trainer.step(), tmp_path / "missing", trainer.step("v_proj")):
            assert post("start_weight_update").is_success
            reply = post("update_weights", update_info={"path": str(path)})
            assert reply.is_success == path.exists()
            assert not reply.is_success or post("finish_weight_update").is_success
        found = served_scores(client, prompt)
    with engine(trainer.saved(), **PACKED) as llm:
        assert torch.equal(found, scores(llm, [prompt]))


def test_the_example_in_the_docs(llama, tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "weight-sync.md").read_text()
    monkeypatch.chdir(tmp_path)
    shutil.copytree(llama, "model")
    names = {}
    with contextlib.ExitStack() as cleanup:
        monkeypatch.setattr(vllm, "LLM", lambda *a, **k: cleanup.enter_context(engine(*a, **k)))
        for code in re.findall(r"(?ms)^```python\n(.*?)^```", page):
            exec(code, names)
        found = scores(names["llm"])
    names["model"].save_pretrained("trained")
    assert torch.equal(found, stock_scores("trained"))
    assert not torch.equal(found, stock_scores(llama))
