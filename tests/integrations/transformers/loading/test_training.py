import copy

import peft
import pytest
import torch
import transformers

import unweight

from tensors import assert_same_bits, save_llama
from tiny_models import tiny_model

IDS = torch.tensor([[1, 50, 7, 150, 3, 8, 8, 21]])


def train(base, steps=8):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM")
    model = peft.get_peft_model(base, config).train()
    optimizer, losses = (
        torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 0.01),
        [],
    )
    for _ in range(steps):
        loss = model(input_ids=IDS, labels=IDS).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return model.eval(), losses


def test_lora_on_a_compressed_base(cli, resident):
    save_llama("source")
    cli("compress", "source", "-o", "bundle")
    model, losses = train(unweight.from_pretrained("bundle", resident))
    _, expected = train(transformers.AutoModelForCausalLM.from_pretrained("source"))
    assert losses == pytest.approx(expected, abs=0.05) and losses[-1] < losses[0] - 0.3

    model.save_pretrained("adapter")
    again = peft.PeftModel.from_pretrained(unweight.from_pretrained("bundle", resident), "adapter")
    with torch.no_grad():
        logits = model(IDS).logits
        assert_same_bits(again(IDS).logits, logits)
        merged = again.merge_and_unload()
        torch.testing.assert_close(merged(IDS).logits, logits, atol=0.03, rtol=0.03)
        merged.save_pretrained("merged")
        cli("compress", "merged", "-o", "tuned")
        expected = unweight.decompress_model(model).merge_and_unload()(IDS).logits
        assert_same_bits(unweight.from_pretrained("tuned", exact=True)(IDS).logits, expected)


WAYS = {
    "everything": lambda model: model.requires_grad_(),
    "a head": lambda model: peft.get_peft_model(
        model, peft.LoraConfig(modules_to_save=["lm_head"])
    ),
    "some tokens": lambda model: peft.get_peft_model(
        model, peft.LoraConfig(trainable_token_indices=[7, 8])
    ),
    "a classifier": lambda model: peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS")),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("way", WAYS)
def test_what_is_asked_for_is_trained(way, caplog):
    dense, results = tiny_model("llama", num_hidden_layers=1), []
    if way == "a classifier":
        dense = transformers.LlamaForSequenceClassification(dense.config).bfloat16()
    for model in (unweight.compress_model(copy.deepcopy(dense), exact=True), dense):
        torch.manual_seed(0)
        model = WAYS[way](model)
        model(input_ids=IDS).logits.float().square().sum().backward()
        results.append({n: p.grad for n, p in model.named_parameters() if p.grad is not None})
    assert any("lora" not in name for name in results[1])
    torch.testing.assert_close(*results, atol=0.02, rtol=0.02)
    named = {
        "everything": "model.layers.0.mlp.up_proj",
        "a head": "lm_head",
        "a classifier": "score",
    }
    assert way not in named or f"{named[way]}.weight: is dense from now on" in caplog.text


def test_adapters_are_not_compressed():
    model = peft.get_peft_model(
        tiny_model("llama", num_hidden_layers=1), peft.LoraConfig(), autocast_adapter_dtype=False
    )
    trainable = model.get_nb_trainable_parameters()
    assert unweight.compress_model(model).get_nb_trainable_parameters() == trainable


def dense_rows(model):
    """What `explain` says of each dense matrix."""
    return {row.name: row.why_dense for row in unweight.explain(model)._rows if row.why_dense}


@pytest.mark.parametrize("tied", [False, True])
def test_a_merge_turns_dense_only_what_had_an_adapter(tied, tmp_path):
    base = unweight.compress_model(
        tiny_model("llama", num_hidden_layers=1, tie_word_embeddings=tied)
    )
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    merged = peft.get_peft_model(base, config).merge_and_unload()
    merged.save_pretrained(tmp_path)
    assert merged.config.tie_word_embeddings == tied
    assert dense_rows(merged) == {
        "model.layers.*.self_attn.q_proj.weight": "it was written to",
        "norms and biases": "not matrices",
    }


@pytest.mark.filterwarnings("ignore")
def test_the_trainer_stops_until_the_cure_is_applied(cli):
    def train(model):
        options = {"use_cpu": True, "report_to": [], "save_strategy": "no", "disable_tqdm": True}
        arguments = transformers.TrainingArguments("out", max_steps=1, learning_rate=0.1, **options)
        data = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}]
        transformers.Trainer(model, arguments, train_dataset=data).train()

    save_llama("source")
    model = unweight.from_pretrained("source")
    before = {name: p.detach().clone() for name, p in model.named_parameters()}
    with pytest.raises(unweight.UnweightError, match=r"is frozen.*requires_grad_\(True\)"):
        train(model)
    assert all(torch.equal(p, before[name]) for name, p in model.named_parameters())
    train(model.requires_grad_(True))
    assert not any(torch.equal(p, before[name]) for name, p in model.named_parameters())


@pytest.mark.parametrize("is_trainable", [False, True])
def test_a_resized_head_is_as_trainable_as_the_user_left_it(is_trainable):
    model = tiny_model("llama", num_hidden_layers=1).requires_grad_(is_trainable)
    unweight.compress_model(model).resize_token_embeddings(300, mean_resizing=False)
    assert {p.requires_grad for p in unweight.decompress_model(model).parameters()} == {
        is_trainable
    }
