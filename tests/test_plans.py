from pathlib import Path

import pytest
import torch

import unweight
from unweight import plans
from unweight.plans import Choice, Hardware, Plan, Setting, read_plan
from unweight.torch.loading import planning

from tensors import save_llama

CONFIGS = Path(__file__).parents[1] / "configs" / "plans"
UP = "model.layers.*.mlp.up_proj"


@pytest.fixture
def text(cli):
    """Of a plan for the tiny model in ./bundle, made on a card that is not here."""
    save_llama("source")
    cli("compress", "source", "-o", "bundle")
    layers = planning.compressed_matrices(unweight.from_pretrained("bundle"))
    choices = {
        Setting(UP, "huffman"): Choice("exponent", "t8", 16),
        Setting(UP, "palette"): Choice("full"),
    }
    shapes = plans.describe_shapes(planning.shapes_of(layers))
    plan = Plan(
        shapes, Hardware('A "card" é', "hopper", 132), False, ("model.layers.1",), {1: choices}
    )
    Path("p.toml").write_text(plan.to_toml())
    assert read_plan(Path("p.toml")) == plan
    return plan.to_toml()


def test_other_hardware_warns_and_still_runs(text, caplog):
    model = unweight.from_pretrained("bundle", plan="p.toml")
    (warning,) = caplog.messages
    assert warning.startswith('p.toml: is for A "card" é (hopper, 132 SMs), and this is ')
    easy, hard = (layer.mlp.up_proj for layer in model.model.layers)
    assert (easy.packed.resident, easy.choice_for(1)) == ("palette", Choice("full"))
    assert (hard.packed.resident, hard.choice_for(1)) == ("huffman", Choice("exponent", "t8", 16))
    ids, default = torch.tensor([[7]]), unweight.from_pretrained("bundle")
    torch.testing.assert_close(model(ids).logits, default(ids).logits, atol=0.01, rtol=0.01)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_as_windows_saves_it(text, encoding):
    Path("w.toml").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert read_plan(Path("w.toml")) == read_plan(Path("p.toml"))


MISTAKES = [
    (
        "hard_layers",
        "hard_layer",
        "unknown key 'hard_layer' in the plan; did you mean 'hard_layers'?",
    ),
    ("decoder_sms", "decoder_sm", "did you mean 'decoder_sms'?"),
    ("[batch.1.huffman]", "[batch.1.hufman]", "did you mean 'huffman'?"),
    ("[batch.1.huffman]", "[batch.one.huffman]", "must be named by a batch size"),
    ('up_proj" = {pipeline = "full"', 'upproj" = {pipeline = "full"', f"did you mean '{UP}'?"),
    ('"full"', '"transcode"', "cannot take 'transcode'; expected auto, direct, full"),
    ('"t8"', '"t88"', "cannot take 't88'; did you mean 't8'?"),
    ("= 16", "= -1", "must be an integer above 0"),
    ("measured = false", "", "the plan has no measured"),
    ("format = 1", "format = 2", "upgrade unweight"),
    ("[[64, 140]]", "[64, 140]", "must be like"),
    ("[[64, 140]]", "[[64, 141]]", "is for another model: it has model.layers.*.mlp.down_proj as"),
    ("matrices = 2", "matrices = 3", "is for another model"),
    ('"model.layers.1"', '"model.layers.2"', "which is no layer of this model"),
    ("[model]", "[model", "is not valid TOML"),
]


def test_mistakes_are_named(cli, text):
    for old, new, cause in MISTAKES:
        assert old in text
        Path("p.toml").write_text(text.replace(old, new))
        line = cli.error("generate", "bundle", "hello", "--plan", "p.toml")
        assert line.startswith("Error: p.toml: ") and cause in line
    assert "none.toml: No such file" in cli.error("generate", "bundle", "hi", "--plan", "none.toml")


@pytest.mark.parametrize("path", sorted(CONFIGS.glob("*.toml")), ids=lambda path: path.stem)
def test_shipped_plans_say_whether_they_were_measured(path):
    assert read_plan(path).measured != ("Not measured" in path.read_text())


@pytest.mark.parametrize(
    ("name", "layer", "projection"),
    [
        ("model.layers.12.mlp.w1", "model.layers.12", "model.layers.*.mlp.w1"),
        ("block.3.layer.1.fc2", "block.3", "block.*.layer.*.fc2"),
        ("0.linear1.inner", "0", "*.linear1.inner"),
        ("lm_head", "lm_head", "lm_head"),
    ],
)
def test_names(name, layer, projection):
    assert (plans.layer_of(name), plans.projection_of(name)) == (layer, projection)
