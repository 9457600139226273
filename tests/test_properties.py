"""Hypothesis tests. They are seeded: conftest.py sets the profile."""

import json
import struct
import tempfile
from pathlib import Path

import numpy as np
import pytest
import safetensors
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import unweight
from unweight.archive.compress import compress
from unweight.archive.decompress import decompress
from unweight.archive.verify import check_digests
from unweight.bundle.presets import PURPOSES, Preset
from unweight.checkpoint import hub
from unweight.checkpoint.folder import open_model
from unweight.checkpoint.header import parse_header
from unweight.codec import ans, huffman, palette, reference
from unweight.codec.forms import RESIDENT_FORMS
from unweight.codec.layout import Layout
from unweight.codec.reference_ans import decode_ans
from unweight.delta.chain import open_base, open_bundle

from samples import DISTRIBUTIONS, as_bytes, read_folder, safetensors_bytes, stepped, write_folder
from tensors import assert_same_bits, dense_linear, normal


@st.composite
def matrices(draw, max_rows=70, max_columns=300, kinds=tuple(DISTRIBUTIONS)):
    shape = draw(st.integers(1, max_rows)), draw(st.integers(1, max_columns))
    rng = np.random.default_rng(draw(st.integers(0, 999)))
    return DISTRIBUTIONS[draw(st.sampled_from(kinds))](rng, shape)


@given(matrices(), st.sampled_from(["BF16", "F16", "U8", "F32", "I64"]))
def test_huffman_chunks(isa, bits, dtype):
    layout, source = Layout.of(dtype, ()), np.tile(as_bytes(bits), 4)
    stored, out = huffman.encode(source, layout), np.empty_like(source)
    huffman.decode(stored, out)
    assert np.array_equal(out, source)


@settings(max_examples=50)
@given(
    matrices(30),
    st.sampled_from(["BF16", "F16", "F32", "F8_E4M3", "F8_E5M2"]),
    st.sampled_from(["no base", *DISTRIBUTIONS, "near"]),
    st.integers(0, 999),
)
def test_ans_chunks(isa, bits, dtype, base_kind, seed):
    rng, source = np.random.default_rng(seed), np.tile(as_bytes(bits), 2)
    layout, base = Layout.of(dtype, bits.shape).at(4 * seed), None
    if base_kind == "no base":
        stored = ans.encode_rows(source, layout)
    else:
        make = DISTRIBUTIONS.get(base_kind, lambda *_: stepped(bits, seed / 999))
        base = np.tile(as_bytes(make(rng, bits.shape)), 2)
        stored = ans.encode_delta(source, layout, base)
    ans.decode(stored, out := np.empty_like(source), base)
    slow = decode_ans(stored.tobytes(), None if base is None else base.tobytes())
    assert out.tobytes() == source.tobytes() == slow


@given(matrices())
def test_palette_chunks(isa, bits):
    stored, out = palette.encode_rows(as_bytes(bits), bits.shape[1]), np.empty_like(bits)
    palette.decode(stored, as_bytes(out))
    assert out.tobytes() == bits.tobytes() == reference.decode_palette(stored.tobytes())


@given(matrices(max_columns=1700), st.sampled_from(list(RESIDENT_FORMS)))
def test_resident_forms(isa, bits, resident):
    dense = dense_linear(bits)
    assert_same_bits(unweight.Linear.from_linear(dense, resident).weight, dense.weight)


@given(
    matrices(130, 1700, ("gaussian", "half pruned", "row scales", "heavy tails")),
    st.lists(st.integers(0, 7), max_size=3),
    st.sampled_from(list(RESIDENT_FORMS)),
    st.booleans(),
)
def test_products(isa, bits, batch, resident, has_bias):
    dense, x = dense_linear(bits, has_bias).requires_grad_(False), normal(*batch, bits.shape[1])
    actual = unweight.Linear.from_linear(dense, resident)(x.float())
    slack = 2e-6 * (1 + x.double().abs() @ dense.weight.double().abs().T)
    expected = dense.double()(x.double())
    assert actual.shape == expected.shape
    assert torch.all((actual - expected).abs() <= slack)


OTHERS = st.tuples(
    st.sampled_from(["U8", "F8_E5M2"]), st.binary().map(lambda b: np.frombuffer(b, np.uint8))
)
TENSORS = st.dictionaries(
    st.text(max_size=9).filter("__metadata__".__ne__), matrices() | OTHERS, max_size=6
)


@settings(max_examples=60)
@given(
    TENSORS, st.booleans(), st.binary(max_size=9), st.sampled_from([*PURPOSES, "delta"]), st.data()
)
def test_bundles(tensors, pad, trailing, purpose, data):
    files = {"w.safetensors": safetensors_bytes(tensors, pad) + trailing, "config.json": b"{}"}
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        model = open_model(hub.locate(write_folder(root / "m", files)))
        base = None
        if purpose == "delta":
            kept = data.draw(st.permutations(list(tensors.items())))[data.draw(st.integers(0, 1)) :]
            near = {n: t if isinstance(t, tuple) else stepped(t, 0.1) for n, t in kept}
            write_folder(root / "base", {"other.safetensors": safetensors_bytes(near)})
            purpose, base = "archive", open_base(hub.locate(root / "base"))
        bundle = compress(model, root / "b", Preset(purpose), base=base)
        decompress(bundle, hub.locate(root / "b"), root / "restored")
        assert read_folder(root / "restored") == files
        read = {
            n: t.view(torch.uint8).numpy().tobytes() for n, t in unweight.iter_tensors(root / "b")
        }
        assert read == {
            n: (t[1] if isinstance(t, tuple) else t).tobytes() for n, t in tensors.items()
        }

        victim = data.draw(st.sampled_from(sorted((root / "b").iterdir())))
        damaged = bytearray(victim.read_bytes())
        at, bit = data.draw(st.integers(0, len(damaged) - 1)), data.draw(st.integers(0, 8))
        damaged[at] ^= 1 << bit & 255
        victim.write_bytes(damaged[:at] if bit == 8 else damaged)
        with pytest.raises(unweight.UnweightError, match=victim.name):
            check_digests(open_bundle(hub.locate(root / "b")))


LIBRARY_TYPES = {"BOOL": 8, "F4": 4, "F6_E2M3": 6, "F8_E8M0": 8, "BF16": 16, "C64": 64, "U64": 64}
JSON = st.recursive(st.none() | st.integers() | st.text(max_size=3), st.lists, max_leaves=4)


@given(st.data())
def test_what_the_safetensors_library_opens_is_accepted(data):
    entries, end = [], 0
    for name in data.draw(st.lists(st.text(max_size=2), max_size=4, unique=True)):
        dtype = data.draw(st.sampled_from(list(LIBRARY_TYPES)))
        shape = [*data.draw(st.lists(st.integers(0, 3), max_size=3)), 4]
        offsets = [end, end := end + int(np.prod(shape)) * LIBRARY_TYPES[dtype] // 8]
        entry = {"dtype": dtype, "shape": shape, "data_offsets": offsets}
        forms = [entry, entry | {"extra": data.draw(JSON)}, list(entry.values())]
        entries.append((name, data.draw(st.sampled_from(forms))))
    entries.append(("__metadata__", data.draw(st.sampled_from([None, {}, {"a": "[b"}]))))
    text = json.dumps(
        dict(data.draw(st.permutations(entries))), ensure_ascii=data.draw(st.booleans())
    )
    space = st.text(" \t\r\n", max_size=3)
    head = (data.draw(space) + text + data.draw(space)).encode()
    file = struct.pack("<Q", len(head)) + head + bytes(end)
    theirs = {(n, t["dtype"], tuple(t["shape"])) for n, t in safetensors.deserialize(file)}
    assert set(parse_header(file[: 8 + len(head)], len(file)).tensors) == theirs
