"""How much each kind of checkpoint shrinks, and that none grows by more than a sliver."""

import numpy as np
import pytest

from samples import gaussian, read_folder, safetensors_bytes, write_folder

RNG = np.random.default_rng(0)
VALUES = RNG.normal(0, 0.02, (512, 1024))


def fp8_e4m3(values):
    """Scaled to fill the range, and cut rather than rounded."""
    bits = (values * 400 / np.abs(values).max()).astype(np.float32).view(np.uint32)
    return (bits >> 24 & 0x80 | np.maximum(bits >> 20 & 0x7FF, 120 << 3) - (120 << 3)).astype(
        np.uint8
    )


def noise(size):
    return "U8", RNG.integers(0, 256, size, np.uint8)


def share(cli, tmp_path, tensors, purpose):
    files = {"model.safetensors": safetensors_bytes(tensors, separators=(",", ":"))}
    report = cli.json("compress", write_folder(tmp_path / "m", files), "--for", purpose, "-o", "b")
    cli("decompress", "b", "-o", "restored")
    assert read_folder(tmp_path / "restored") == files
    return report["bundle_bytes"] / report["source_bytes"]


@pytest.mark.parametrize(
    ("dtype", "array", "most"),
    [
        ("F16", VALUES.astype(np.float16), 0.86),
        ("F32", VALUES.astype(np.float32), 0.84),
        ("F32", (gaussian(512, 1024).astype(np.uint32) << 16), 0.34),
        ("F8_E4M3", fp8_e4m3(VALUES), 0.84),
    ],
    ids=["F16", "F32", "F32 from BF16", "FP8"],
)
def test_other_types_shrink(cli, tmp_path, dtype, array, most):
    assert share(cli, tmp_path, {"w": (dtype, array)}, "distribution") <= most


HOPELESS = {
    "one tensor": {"w": noise(1 << 20)},
    "scalars": {f"{i}": noise(4) for i in range(5000)},
    "just too large to share a blob": {f"{i}": noise(8193) for i in range(100)},
    "large and small by turns": {f"{i}": noise(1 if i % 2 else 8193) for i in range(200)},
    "narrow matrices": {f"{i}": RNG.integers(0, 1 << 16, (3000, 3), np.uint16) for i in range(50)},
}


@pytest.mark.parametrize("case", HOPELESS)
def test_noise_grows_by_a_sliver_at_most(cli, tmp_path, purpose, case):
    assert share(cli, tmp_path, HOPELESS[case], purpose) <= 1.03
