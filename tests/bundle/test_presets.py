from pathlib import Path

import pytest

from unweight.bundle.presets import Preset, read_preset
from unweight.files.names import tensor_role

CONFIGS = Path(__file__).parents[2] / "configs"


def test_shipped_presets():
    assert {path.stem: read_preset(path) for path in CONFIGS.glob("*.toml")} == {
        "archive": Preset("archive"),
        "distribution": Preset("distribution"),
        "inference": Preset("inference"),
        "mlp-only": Preset("distribution", "mlp"),
    }


def test_options_override_the_preset(cli, model):
    report = cli.json(
        "compress", model, "--config", CONFIGS / "mlp-only.toml", "--for", "inference"
    )
    assert (report["bundle"], report["for"], report["only"]) == (
        "model.inference",
        "inference",
        "mlp",
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_as_windows_saves_it(tmp_path, encoding):
    (tmp_path / "p").write_bytes('# café\r\nfor = "inference"\r\nthreads = 3\r\n'.encode(encoding))
    assert read_preset(tmp_path / "p") == Preset("inference", threads=3)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("thread = 2", "unknown key 'thread'; did you mean 'threads'?"),
        ('for = "speed"', "it must be 'distribution' or 'inference'"),
        ("threads = true", "it must be an integer above 0"),
        ("for = inference", "is not valid TOML"),
    ],
)
def test_mistakes_are_named(cli, model, text, cause):
    Path("p.toml").write_text(text)
    line = cli.error("compress", model, "--config", "p.toml")
    assert line.startswith("Error: p.toml: ")
    assert cause in line


@pytest.mark.parametrize(
    ("name", "role"),
    [
        ("model.layers.3.mlp.gate_proj.weight", "mlp"),
        ("model.layers.3.block_sparse_moe.input_linear.weight", "mlp"),
        ("layers.0.feed_forward.w1.weight", "mlp"),
        ("decoder.layers.0.fc1.weight", "mlp"),
        ("encoder.block.0.layer.1.DenseReluDense.wi.weight", "mlp"),
        ("encoder.layer.0.output.dense.weight", "mlp"),
        ("encoder.layer.0.attention.output.dense.weight", "attention"),
        ("model.layers.3.self_attn.o_proj.weight", "attention"),
        ("lm_head.weight", "embedding"),
        ("model.layers.3.mlp.experts.down_proj_bias", "other"),
    ],
)
def test_tensor_roles(name, role):
    assert tensor_role(name, 2) == role
