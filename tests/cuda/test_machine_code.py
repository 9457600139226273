"""Counts from the compiled kernels. None of this is a timing."""

import importlib.metadata
import re
import subprocess

import pytest

from unweight.cuda.build import compiler, nvrtc, triton
from unweight.cuda.variants import (
    ALL_HOPPER_MATMULS,
    HOPPER_DECODE,
    HOPPER_MATMULS,
    HUFFMAN_DECODER,
    TRITON_GROUPED_MATMULS,
    TRITON_MATMULS,
    VARIANTS,
)
from unweight.errors import UnweightError

from ptx.parse import parse

EVERY_VARIANT = list(dict.fromkeys([*VARIANTS["hopper"], *VARIANTS["triton"]]))
WEIGHTS_PER_THREAD_AND_STEP = 128 * 64 // 256
SM_SHARED_BYTES, RESERVED_SHARED_BYTES = 228 << 10, 1 << 10
# The most shared memory that a block can have: on an A100, an RTX 40 and an RTX 50.
OTHER_CARDS = {"sm_80": 163 << 10, "sm_89": 99 << 10, "sm_120": 99 << 10}


def lines_of(binary, tmp_path):
    """Instructions and labels, a line each."""
    files = importlib.metadata.files("nvidia-cuda-nvdisasm")
    tool = next(file for file in files if file.name == "nvdisasm").locate()
    (tmp_path / "k.cubin").write_bytes(binary.cubin)
    text = subprocess.check_output([tool, "-c", tmp_path / "k.cubin"], text=True)
    return re.findall(r"(?m)(?<=\*/) +(\S.*;)|^(\.L\w+:)", text)


def disassemble(variant, tmp_path, arch="sm_90a"):
    return lines_of(compiler.binary(variant, arch), tmp_path)


def loops_around(opcode, lines):
    """Each loop that has the opcode, inner ones first, with all its branches counted as taken."""
    labels = {label[:-1]: i for i, (_, label) in enumerate(lines) if label}
    found = [i for i, (text, _) in enumerate(lines) if opcode in text]
    for end in range(found[0], len(lines)):
        target = re.search(r"BRA.*`\((.*)\)", lines[end][0])
        if target and any(labels[target[1]] < at < end for at in found):
            yield [text for text, _ in lines[labels[target[1]] : end + 1] if text]


def main_loop(lines):
    return next(loops_around("HGMMA", lines))


@pytest.mark.parametrize("variant", ALL_HOPPER_MATMULS, ids=lambda v: v.name)
@pytest.mark.slow
def test_main_loop(variant, tmp_path):
    loop = main_loop(disassemble(variant, tmp_path))
    stages = 2 if variant.overlaps else variant.matrices
    if variant.tokens <= 16:
        max_each = 3 if variant in HOPPER_MATMULS else 3.2
        assert len(loop) <= max_each * variant.matrices * WEIGHTS_PER_THREAD_AND_STEP
    # All the work is inside what was counted: the wait, the verbatim load and the release.
    assert sum("LDS.128" in text for text in loop) == 4 * stages
    assert sum("SYNCS" in text for text in loop) == 2 * stages
    # A serialised wgmma has a wait of its own.
    kinds = re.findall(r"WARPGROUP\.ARRIVE|HGMMA|WARPGROUP\.DEPBAR", "".join(loop))
    assert kinds == ["WARPGROUP.ARRIVE", *["HGMMA"] * 4, "WARPGROUP.DEPBAR"] * stages
    assert (
        re.findall(r"DEPBAR\.LE gsb0, 0x(\d)", "".join(loop)) == [f"{variant.overlaps:d}"] * stages
    )


@pytest.mark.parametrize(
    "variant", [v for v in ALL_HOPPER_MATMULS if v.overlaps], ids=lambda v: v.name
)
def test_ptxas_leaves_the_weights_of_a_wgmma_in_flight_alone(variant, tmp_path):
    """The executor runs PTX, whose registers are virtual, so it cannot see this."""
    groups, writes = [set()], 0
    for text in 2 * main_loop(disassemble(variant, tmp_path)):
        if multiply := re.match(r"HGMMA\S* R\d+, R(\d+)", text):
            groups[-1] |= set(range(int(multiply[1]), int(multiply[1]) + 4))
        elif "WARPGROUP.DEPBAR" in text:
            assert len(groups[-1]) == 16
            groups = [groups[-1], set()]
        elif written := re.match(r"(?:@\S+ )?(\S+) (?:P\w+, )?R(\d+)", text):
            count = 4 if ".128" in written[1] else 2 if re.search("64|WIDE", written[1]) else 1
            assert set().union(*groups).isdisjoint(range(int(written[2]), int(written[2]) + count))
            writes += count * any(groups)
    assert writes >= 3 * 16  # The weights of each stage but the first, with a wgmma in flight.


@pytest.mark.parametrize(
    "variant", [v for v in ALL_HOPPER_MATMULS if v.tile == "palette"], ids=lambda v: v.name
)
@pytest.mark.slow
def test_the_producer_starts_its_fixed_copies_before_it_uses_side_starts(variant, tmp_path):
    """A load stalls only its first use. A tile takes three copies, and then the side entries'."""
    texts = [text for text, _ in disassemble(variant, tmp_path)]
    copies = [i for i, text in enumerate(texts) if "UBLKCP" in text]
    assert len(copies) == 2 * 4  # While the ring first fills, and afterwards.
    for last_fixed, side in zip(copies[2::4], copies[3::4], strict=True):
        for load in [i for i in range(side) if texts[i].startswith("LDG.E ")][-2:]:
            register = re.search(r"R\d+", texts[load])[0]
            reads = re.compile(rf",.*\b{register}\b")
            assert next(i for i in range(load + 1, side) if reads.search(texts[i])) > last_fixed


def turns_in_flight(loop):
    """How many whole turns' worth of copies every wait in a Triton kernel's loop lets run on."""
    code = "".join(loop)
    pending = [int(count, 16) for count in re.findall(r"DEPBAR\.LE SB\d, (\w+)", code)]
    return min(pending) // code.count("LDGDEPBAR")


@pytest.mark.parametrize("arch", OTHER_CARDS)
@pytest.mark.parametrize(
    "variant", [*TRITON_MATMULS, *TRITON_GROUPED_MATMULS], ids=lambda v: v.name
)
@pytest.mark.slow
def test_triton_loads_the_next_tile_while_it_multiplies_this_one(variant, arch, tmp_path):
    loops = list(loops_around("HMMA", disassemble(variant, tmp_path, arch)))
    assert len(loops) == variant.matrices
    for loop in loops:
        assert turns_in_flight(loop) == 1
        # Every read is an asynchronous copy, and rebuilt weights need no exchange between lanes.
        assert not [text for text in loop if re.search(r"\b(LDG|SHFL)\b", text)]
        assert variant.tokens > 16 or len(loop) <= 8 * WEIGHTS_PER_THREAD_AND_STEP


def test_a_single_buffer_shows_in_the_machine_code(monkeypatch, tmp_path):
    monkeypatch.setattr(triton, "TRITON_BUFFERS", 1)
    (loop,) = loops_around("HMMA", lines_of(triton.build(TRITON_MATMULS[0], "sm_89"), tmp_path))
    assert turns_in_flight(loop) == 0


def assert_no_local_memory(variant, arch, tmp_path):
    assert compiler.binary(variant, arch).spill_bytes == 0
    assert not re.search(r"\b(LDL|STL)\b", str(disassemble(variant, tmp_path, arch)))


@pytest.mark.parametrize("variant", EVERY_VARIANT, ids=lambda v: v.name)
@pytest.mark.slow
def test_no_local_memory(variant, tmp_path):
    assert_no_local_memory(variant, "sm_90a", tmp_path)


@pytest.mark.parametrize("arch", OTHER_CARDS)
@pytest.mark.parametrize("variant", VARIANTS["triton"], ids=lambda v: v.name)
@pytest.mark.slow
def test_a_block_fits_other_cards_with_no_local_memory(variant, arch, tmp_path):
    assert_no_local_memory(variant, arch, tmp_path)
    binary = compiler.binary(variant, arch)
    assert binary.shared_bytes <= OTHER_CARDS[arch]
    assert binary.threads * binary.registers <= 1 << 16


@pytest.mark.parametrize("variant", ALL_HOPPER_MATMULS, ids=lambda v: v.name)
def test_blocks_fit_an_sm(variant):
    binary = compiler.binary(variant, "sm_90a")
    assert variant.blocks_per_sm * (binary.shared_bytes + RESERVED_SHARED_BYTES) <= SM_SHARED_BYTES
    assert variant.blocks_per_sm * binary.threads * binary.registers <= 1 << 16
    assert variant.stages * 128 * 64 * 1.5 >= 48 << 10
    # A warpgroup that asks for more registers than the others give back would wait for ever.
    if counts := dict(re.findall(r"setmaxnreg\.(inc|dec)\S* (\d+)", binary.ptx)):
        assert 2 * int(counts["inc"]) + int(counts["dec"]) <= 3 * binary.registers


def test_a_split_tile_costs_one_gpu_fence(tmp_path):
    assert str(disassemble(HOPPER_MATMULS[0], tmp_path)).count("MEMBAR.ALL.GPU") == 1


@pytest.mark.parametrize(
    ("variant", "entry"), [(HOPPER_DECODE, "decode"), (HUFFMAN_DECODER, "to_dense")]
)
def test_dense_rows_are_stored_16_bytes_at_a_time(variant, entry):
    instructions = parse(compiler.binary(variant, "sm_90a").ptx, entry).instructions
    assert [i.parts[2] for i in instructions if i.parts[:2] == ("st", "global")] == ["v4"] * 4


def test_a_decoder_block_fits_beside_a_narrow_matmul():
    both = [compiler.binary(variant, "sm_90a") for variant in (HUFFMAN_DECODER, HOPPER_MATMULS[3])]
    assert sum(binary.threads * binary.registers for binary in both) <= 1 << 16
    assert sum(binary.shared_bytes + RESERVED_SHARED_BYTES for binary in both) <= SM_SHARED_BYTES


def test_a_serialised_wgmma_fails_the_build():
    sources = nvrtc.read_sources()
    sources["matmul.cu"] = sources["matmul.cu"].replace(
        "grow_registers<232>", "grow_registers<168>"
    )
    with pytest.raises(UnweightError, match=r"\(C75"):
        nvrtc.build(HOPPER_MATMULS[-1], sources)
