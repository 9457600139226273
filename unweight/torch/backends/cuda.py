"""NVIDIA's backend: torch's memory and streams around whichever launcher the card gets."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from unweight import system
from unweight.codec.layout import padded
from unweight.cuda import selection
from unweight.cuda.background import Job
from unweight.cuda.build.compiler import MIN_CAPABILITY
from unweight.cuda.grouped import GroupedMatmul, Routing
from unweight.cuda.launchers import Launcher
from unweight.cuda.matmul import Matmul
from unweight.cuda.tiles import (
    INPUT_ALIGNMENT,
    OUTPUT_ALIGNMENT,
    TILE_ROWS,
    TiledMatrix,
    pack_tiles,
)
from unweight.cuda.variants import MAX_EXPERTS
from unweight.errors import UnweightError
from unweight.plans import AUTO, Choice, Hardware
from unweight.torch.backends import cpu, prefetch
from unweight.torch.internals import current_cuda_stream
from unweight.torch.packed import Format, PackedWeight

LAYOUT = "cuda"
DEVICE = torch.device("cuda")
SKIPS_EXPERTS = False
PREFETCHES = True
CHUNK_ROUTES = 16384  # A long prompt is taken this much at a time, which bounds the scratch.
_ALIGNED_BYTES = 2 * INPUT_ALIGNMENT
MAX_MATMULS = 16  # Kept ready with each matrix. Prompts come in every length.


@functools.cache  # Even to read a device's type takes a noticeable part of a launch.
def _ordinal(device: torch.device) -> int | None:
    if device.type != "cuda":
        raise UnweightError(
            f"weights packed for a GPU are on {device}; move their module with .to()"
        )
    return device.index


def launcher_and_stream(device: torch.device) -> tuple[Launcher, int]:
    if (ordinal := _ordinal(device)) is None:
        ordinal = torch.cuda.current_device()
    return selection.launcher_for(ordinal), current_cuda_stream(ordinal)


def obstacle(device: torch.device) -> str | None:
    if torch.version.hip:  # ROCm's devices are called cuda too.
        return "Unweight has no kernels for AMD's cards"
    if not system.RUNS_GPUS:
        return "our CUDA kernels need Linux or WSL"
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < divmod(
        MIN_CAPABILITY, 10
    ):
        return "our CUDA kernels need an Ampere card or a later one"
    return None


def hardware(device: torch.device) -> Hardware:
    launcher, _ = launcher_and_stream(device)
    return Hardware(launcher.device.name, launcher.name, launcher.device.sms)


def repack(weight: PackedWeight, resident: str) -> PackedWeight:
    def tiles(payload: Tensor, rows: int) -> Tensor:
        if not rows * weight.columns:
            return payload
        threads = torch.get_num_threads()
        return torch.from_numpy(
            pack_tiles(payload.numpy(), rows, weight.columns, resident, threads)
        )

    parts = _concatenate_experts(weight) if len(weight.shape) == 3 else weight.payloads
    payloads = tuple(tiles(payload, _payload_rows(weight)) for payload in parts)
    return PackedWeight(Format(LAYOUT, resident), weight.shape, payloads, weight.parts)


def _payload_rows(weight: PackedWeight) -> int:
    """In a stack, each expert's rows are padded to whole tiles."""
    if len(weight.shape) == 2:
        return weight.rows
    return weight.shape[0] * padded(weight.rows // weight.parts, TILE_ROWS)


def _concatenate_experts(weight: PackedWeight) -> Iterable[Tensor]:
    """For each part of a stack, the CPU's payload of all its experts as one matrix."""
    experts, part_rows = weight.shape[0], weight.rows // weight.parts
    # Repeated rows pad it, since zeros could crowd a real value out of a palette.
    rows = torch.arange(_payload_rows(weight) // experts, device="cpu") % part_rows
    dense, pieces = torch.empty(weight.shape[1:], dtype=torch.bfloat16, device="cpu"), []
    for number in range(experts):
        parts = cpu.decode_expert(weight, number, dense).chunk(weight.parts)
        pieces.append([cpu.pack(part[rows]).payloads[0] for part in parts])
    return map(torch.cat, zip(*pieces, strict=True))


def choices(device: torch.device, resident: str, tokens: int) -> list[Choice]:
    launcher, _ = launcher_and_stream(device)
    kernels = ["auto", *launcher.kernels_to_tune(tokens)]
    if resident == "palette":
        return [Choice("direct", kernel) for kernel in kernels]
    pipelines = ["transcode" if tile == "palette" else tile for tile in launcher.tiles]
    sms = dict.fromkeys([0, *(launcher.device.sms // part for part in (16, 8, 2, 1))])
    return [Choice(*choice) for choice in itertools.product(pipelines, kernels, sms)]


def scratch_bytes(rows: int, columns: int, resident: str, tokens: int, choice: Choice) -> int:
    tile = "exponent" if choice.pipeline == "exponent" else "palette"
    matrix = TiledMatrix(0, rows, columns, resident)
    return Job(matrix, tile, 0).size if matrix.needs_decoding else 0


def _matrix(weight: PackedWeight, part: int = 0) -> TiledMatrix:
    address = weight.payloads[part].data_ptr()
    return TiledMatrix(address, _payload_rows(weight), weight.columns, weight.resident)


def decode(weight: PackedWeight, experts: Iterable[int] | None = None) -> Tensor:
    if len(weight.shape) == 2:
        return _decode_payload(weight, 0)
    count, rows, columns = weight.shape
    parts = (_decode_payload(weight, part).view(count, -1, columns) for part in range(weight.parts))
    return torch.cat([part[:, : rows // weight.parts] for part in parts], 1)


def _decode_payload(weight: PackedWeight, part: int) -> Tensor:
    launcher, stream = launcher_and_stream(weight.device)
    payload, matrix, columns = weight.payloads[part], _matrix(weight, part), weight.columns
    rows = matrix.rows
    out = payload.new_empty((rows, matrix.dense_stride), dtype=torch.bfloat16)
    if out.numel() and matrix.needs_decoding:
        launcher.huffman.decode(matrix, "dense", out.data_ptr(), stream)
    elif out.numel():
        launcher.decode(matrix, out.data_ptr(), stream)
    return _trim(out, columns)


def gather(weight: PackedWeight, indices: Tensor) -> Tensor:
    launcher, stream = launcher_and_stream(weight.device)
    (payload,), columns = weight.payloads, weight.columns
    matrix, indices = _matrix(weight), indices.long().contiguous()
    out = payload.new_empty((*indices.shape, matrix.dense_stride), dtype=torch.bfloat16)
    if out.numel():
        source = launcher.huffman if matrix.needs_decoding else launcher
        source.gather(matrix, indices.data_ptr(), indices.numel(), out.data_ptr(), stream)
    return _trim(out, columns)


class _Prepared:
    """What is kept with a matrix between its matmuls."""

    def __init__(self, weight: PackedWeight) -> None:
        self.matrix = _matrix(weight)
        self.streams: set[int] = set()  # Those that have run a matmul of it, outside any graph.
        self._payload = weight.payloads[0]

    def may_start_early(self, launcher: Launcher, stream: int) -> bool:
        """Whether the matmul that is about to be queued may read it while earlier kernels run.

        Payloads never change, but a move or a copy that is still queued may be filling them. So the
        first matmul on a stream waits in full, and that also covers all that are queued behind it.
        A graph starts only when all before it has ended, and it cannot hold the copy if a matmul
        has already run outside it.
        """
        if stream in self.streams:
            return True
        if launcher.device.capture_id(stream):
            return bool(self.streams)
        self.streams.add(stream)
        return False

    def allocate(self, size: int) -> tuple[int, Tensor]:
        """Scratch from torch's allocator, which keeps the order of streams and graphs."""
        scratch = self._payload.new_empty(size)
        return scratch.data_ptr(), scratch


def _prepare(weight: PackedWeight) -> _Prepared:
    prepared: _Prepared | None = weight.cache.get(_Prepared)
    if prepared is None:
        prepared = weight.cache[_Prepared] = _Prepared(weight)
    return prepared


def multiply(weight: PackedWeight, x: Tensor, bias: Tensor | None, choice: Choice) -> Tensor | None:
    launcher, stream = launcher_and_stream(weight.device)
    tokens = x.numel() // weight.columns
    is_too_many = tokens > launcher.max_fused_tokens and choice.pipeline == "auto"
    if x.dtype is not torch.bfloat16 or is_too_many:
        return None
    matrix = _prepare(weight).matrix
    if matrix.needs_decoding:
        matrix, _scratch = _with_high_parts(launcher, stream, weight, tokens, choice)
    request = Matmul((matrix,), tokens, () if bias is None else (bias.data_ptr(),), choice.kernel)
    matmul = _matmul(launcher, weight, request, x.shape)
    if bias is None and not matrix.needs_decoding:  # Then no address in it can change.
        if len(weight.matmuls) >= MAX_MATMULS:
            weight.matmuls.clear()
        weight.matmuls[x.shape, x.dtype, x.device, choice] = matmul
    return matmul(x)


def _matmul(
    launcher: Launcher, weight: PackedWeight, request: Matmul, shape: torch.Size
) -> Callable[[Tensor], Tensor]:
    """A function that queues `request` for an input of that shape, with all else worked out."""
    (matrix,), tokens, device = request.matrices, request.tokens, weight.device
    run, prepared = launcher.prepare(request), _prepare(weight)
    payload, allocate, streams = weight.payloads[0], prepared.allocate, prepared.streams
    padding, rows = matrix.input_stride - matrix.columns, matrix.rows
    out_shape, is_padded = (*shape[:-1], matrix.output_stride), matrix.output_stride != rows
    out_strides = tuple(math.prod(out_shape[axis + 1 :]) for axis in range(len(out_shape)))
    is_palette = not matrix.needs_decoding  # Otherwise the kernel before it may be its decoder.

    def matmul(x: Tensor) -> Tensor:
        _, stream = launcher_and_stream(device)
        address = x.data_ptr()
        if padding or address % _ALIGNED_BYTES or not x.is_contiguous():
            x = _aligned(F.pad(x, (0, padding)) if padding else x)
            address = x.data_ptr()
        out = x.new_empty_strided(out_shape, out_strides)  # It is quicker than new_empty.
        prefetch.enter(launcher, stream, payload, tokens)
        is_early = is_palette and (stream in streams or prepared.may_start_early(launcher, stream))
        run(address, (out.data_ptr(),), stream, is_early, allocate)
        return _trim(out, rows) if is_padded else out

    return matmul


def _with_high_parts(
    launcher: Launcher, stream: int, weight: PackedWeight, tokens: int, choice: Choice
) -> tuple[TiledMatrix, Tensor | None]:
    """A Huffman-resident matrix as a matmul reads it, and memory to hold until that is queued."""
    prepared, tile = _prepare(weight), prefetch.tile_for(choice, launcher)
    matrix, scratch = prepared.matrix, None
    decoding = prefetch.enter(launcher, stream, weight.payloads[0], tokens)
    address = decoding.take(matrix, tile) if decoding else None
    if address is None:
        address, scratch = prepared.allocate(matrix.high_part_bytes(tile))
        launcher.huffman.decode(matrix, tile, address, stream, choice.decoder_sms)
    return matrix.with_high_parts(tile, address), scratch


def multiply_together(
    weights: Sequence[PackedWeight],
    x: Tensor,
    biases: Sequence[Tensor | None] = (),
    is_gated: bool = False,
) -> list[Tensor] | None:
    """The products of up to three matrices with `x` from one launch, or None to run them apart.

    `x` is not empty, and each bias is contiguous and BF16. With `is_gated`, the matrices are gate
    and up, and the one result is silu(gate(x)) * up(x).
    """
    launcher, stream = launcher_and_stream(x.device)
    *batch, columns = x.shape
    tokens = x.numel() // columns
    if (
        x.dtype is not torch.bfloat16
        or tokens > (launcher.max_gated_tokens if is_gated else launcher.max_fused_tokens)
        or columns % INPUT_ALIGNMENT
        # Huffman-resident matrices run apart, so that each is used as soon as it is decoded.
        or any(w.form.needs_decoding or w.rows % OUTPUT_ALIGNMENT for w in weights)
    ):
        return None
    each = [_prepare(weight) for weight in weights]
    addresses = tuple(0 if bias is None else bias.data_ptr() for bias in biases)
    run = launcher.prepare(
        Matmul(tuple(p.matrix for p in each), tokens, addresses, "auto", is_gated)
    )
    x = _aligned(x)
    outs = [x.new_empty((*batch, weight.rows)) for weight in (weights[:1] if is_gated else weights)]
    prefetch.enter(launcher, stream, weights[0].payloads[0], tokens)
    verdicts = [prepared.may_start_early(launcher, stream) for prepared in each]  # Each is told.
    run(x.data_ptr(), [out.data_ptr() for out in outs], stream, all(verdicts), each[0].allocate)
    return outs


def swiglu(gate: PackedWeight, up: PackedWeight, down: PackedWeight, x: Tensor) -> Tensor | None:
    if gated := multiply_together((gate, up), x, is_gated=True):
        return multiply(down, gated[0], None, AUTO)
    both = multiply_together((gate, up), x)  # As one launch, they leave fewer SMs idle.
    return multiply(down, F.silu(both[0]).mul_(both[1]), None, AUTO) if both else None


def experts(
    gate_up: PackedWeight, down: PackedWeight, x: Tensor, chosen: Tensor, weights: Tensor
) -> Tensor | None:
    launcher, stream = launcher_and_stream(x.device)
    if (
        not launcher.group_sizes
        or x.dtype is not torch.bfloat16
        or down.rows % INPUT_ALIGNMENT
        or down.columns % INPUT_ALIGNMENT
        or down.shape[0] > MAX_EXPERTS
    ):
        return None
    held, matrices = [], []
    for stack in (gate_up, down):
        for part, payload in enumerate(stack.payloads):
            matrix = _matrix(stack, part)
            if matrix.needs_decoding:
                held.append(payload.new_empty(matrix.high_part_bytes("palette")))
                launcher.huffman.decode(matrix, "palette", held[-1].data_ptr(), stream)
                matrix = matrix.with_high_parts("palette", held[-1].data_ptr())
            matrices.append(matrix)
    chunks = (t.split(max(1, CHUNK_ROUTES // chosen.shape[1])) for t in (x, chosen, weights))
    sums = [
        _run_experts(launcher, stream, matrices, down, *chunk)
        for chunk in zip(*chunks, strict=True)
    ]
    return sums[0] if len(sums) == 1 else torch.cat(sums)


def _run_experts(
    launcher: Launcher,
    stream: int,
    matrices: list[TiledMatrix],
    down: PackedWeight,
    x: Tensor,
    chosen: Tensor,
    weights: Tensor,
) -> Tensor:
    x, chosen, weights = _aligned(x), chosen.long().contiguous(), weights.float().contiguous()
    sizes = len(x), chosen.shape[1], down.shape[0], launcher.group_sizes
    routing = Routing(chosen.data_ptr(), weights.data_ptr(), *sizes)
    routes, hidden, inner, scratch = routing.routes, down.rows, down.columns, 0
    if routing.tokens > 1:
        words = x.new_empty(routing.scratch_bytes // 4, dtype=torch.int32)
        launcher.router.sort(routing, scratch := words.data_ptr(), stream)
        x = x.index_select(0, words[-routes:])
    # Nothing is written for a route that is dropped.
    gated, out = x.new_zeros(routes * (inner + hidden)).split([routes * inner, routes * hidden])
    allocate = _prepare(down).allocate
    for stacks, rows, source, target in (
        (matrices[:2], inner, x, gated),
        (matrices[2:], hidden, gated, out),
    ):
        request = GroupedMatmul(routing, scratch, tuple(stacks), rows)
        launcher.multiply_experts(request, source.data_ptr(), target.data_ptr(), stream, allocate)
    return torch.sum(out.view(*chosen.shape, hidden), 1)


def _aligned(x: Tensor) -> Tensor:
    if x.is_contiguous() and x.data_ptr() % _ALIGNED_BYTES == 0:
        return x
    return x.clone(memory_format=torch.contiguous_format)


def _trim(rows: Tensor, width: int) -> Tensor:
    return rows if rows.shape[-1] == width else rows[..., :width].contiguous()
