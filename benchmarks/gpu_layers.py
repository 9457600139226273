"""Times the matmuls of one Llama layer beside cuBLAS, under CUDA graphs.

A layer is four matmuls: q, k and v together, o, gate and up together, and down. cuBLAS gets each as
one concatenated matrix, and is spared the SiLU that ours applies. Copies of the weights rotate past
the L2. The Huffman decoder runs in line, on all SMs. "control" is our matmul on uncompressed tiles,
which tells the cost of rebuilding from that of the matmul. "stock" is the backend in torch's own
operators. "Dense GB/s" is the uncompressed bytes over the time, and the last four columns are times
cuBLAS for each matmul.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import click
import torch
import torch.nn.functional as F
from torch import Tensor

from unweight.cuda import selection
from unweight.cuda.build import compiler
from unweight.cuda.driver import Device
from unweight.cuda.hopper import Hopper
from unweight.cuda.launchers import Launcher
from unweight.cuda.matmul import Matmul
from unweight.cuda.tiles import TiledMatrix, dense_tiles, pack_bits
from unweight.cuda.variants import HOPPER_ARCH, HOPPER_MATMULS
from unweight.plans import AUTO
from unweight.torch.backends import cpu, stock
from unweight.torch.packed import PackedWeight
from unweight.tuning import graphs

import gpu_rows

# The hidden size, the size of the keys and that of the MLP.
MODELS = {"Llama 8B": (4096, 1024, 14336), "Llama 70B": (8192, 1024, 28672), "Toy": (32, 16, 32)}
TOKENS = (1, 16, 64, 128, 512, 8, 32, 256, 1024, 2048)  # The most telling first.
ROTATED_BYTES = 400 << 20  # Several times any L2.
MAX_RELATIVE_ERROR = 0.01


class Way(NamedTuple):
    """One way to run a matmul."""

    pipeline: str
    kernel: str = "auto"
    # Whether the ring fills while the previous matmul ends. Behind a torch kernel it gains less.
    is_chained: bool = False

    def __str__(self) -> str:
        words = self.pipeline, self.kernel * (self.kernel != "auto"), "chained" * self.is_chained
        return ", ".join(filter(None, words))


CUBLAS, DIRECT, CHAINED = Way("cublas"), Way("direct"), Way("direct", is_chained=True)
STOCK = Way("stock")
FORMS = {"control": "tiles", "transcode": "huffman", "exponent": "huffman"}  # Or else "palette".


@functools.cache
def control_for(card: Device) -> Launcher:
    variants = [variant._replace(tile="dense") for variant in HOPPER_MATMULS]
    compiler.warm_cache(variants, HOPPER_ARCH)
    return Hopper(card, variants)


class Projection:
    """Matrices that share an input, with copies of them in each form."""

    def __init__(self, rows: Sequence[int], columns: int, rotated_bytes: int) -> None:
        self.rows = list(rows)
        self.columns = columns
        self.launcher = selection.launcher_for(0)
        self.device = gpu_rows.device()
        dense = (0.02 * torch.randn(sum(rows), columns, device=self.device)).bfloat16()
        self.dense = [dense.clone() for _ in range(1 + 4 * rotated_bytes // (3 * dense.nbytes))]
        self._payloads: list[Tensor] = []
        self.matrices = functools.cache(self._pack)

    def _pack(self, form: str) -> list[tuple[TiledMatrix, ...]]:
        resident, tile = ("palette", "dense") if form == "tiles" else (form, "palette")
        copies_of_each = []
        for weights in self.dense[0].split(self.rows):
            bits = weights.cpu().view(torch.uint16).numpy()
            packed = dense_tiles(bits) if form == "tiles" else pack_bits(bits, resident)
            uploaded = torch.from_numpy(packed).to(self.device)
            copies = [uploaded.clone() for _ in self.dense]
            self._payloads += copies
            shape = len(weights), self.columns
            copies_of_each.append(
                [TiledMatrix(copy.data_ptr(), *shape, resident, tile) for copy in copies]
            )
        return list(zip(*copies_of_each, strict=True))

    @functools.cached_property
    def _for_stock(self) -> list[PackedWeight]:
        packed = stock.repack(cpu.pack(self.dense[0].cpu()), "palette")
        return [packed.to(self.device) for _ in self.dense]

    def _is_gated(self, way: Way, tokens: int) -> bool:
        can_gate = way.pipeline == "direct" and tokens <= self.launcher.max_gated_tokens
        return can_gate and len(self.rows) == 2

    def multiply(self, way: Way, x: Tensor, copy: int) -> list[Tensor]:
        if way == CUBLAS:
            return [F.linear(x, self.dense[copy])]
        if way == STOCK:
            product = stock.multiply(self._for_stock[copy], x, None, AUTO)
            assert product is not None
            return [product]
        launcher = control_for(self.launcher.device) if way.pipeline == "control" else self.launcher
        stream = torch.cuda.current_stream().cuda_stream if x.is_cuda else 0
        matrices = self.matrices(FORMS.get(way.pipeline, "palette"))[copy]
        if way.pipeline == "full":
            decoded = x.new_empty(self.dense[copy].shape)
            for matrix, part in zip(matrices, decoded.split(self.rows), strict=True):
                launcher.decode(matrix, part.data_ptr(), stream)
            return [F.linear(x, decoded)]
        if matrices[0].needs_decoding:
            tile = "exponent" if way.pipeline == "exponent" else "palette"
            scratch = [x.new_empty(m.high_part_bytes(tile), dtype=torch.uint8) for m in matrices]
            pairs = [(m, s.data_ptr()) for m, s in zip(matrices, scratch, strict=True)]
            for matrix, address in pairs:
                launcher.huffman.decode(matrix, tile, address, stream)
            matrices = tuple(matrix.with_high_parts(tile, address) for matrix, address in pairs)

        def allocate(size: int) -> tuple[int, Tensor]:
            sums = x.new_empty(size, dtype=torch.uint8)
            return sums.data_ptr(), sums

        is_gated = self._is_gated(way, len(x))
        outs = [x.new_empty((len(x), rows)) for rows in self.rows[: 1 if is_gated else None]]
        addresses = [out.data_ptr() for out in outs]
        run = launcher.prepare(Matmul(matrices, len(x), (), way.kernel, is_gated))
        run(x.data_ptr(), addresses, stream, way.is_chained, allocate)
        return outs

    def relative_error(self, way: Way, x: Tensor) -> float:
        """It waits for the GPU, so after it the weights are safe to read early."""
        found = torch.cat(self.multiply(way._replace(is_chained=False), x, 0), 1).float()
        if way.is_chained and x.is_cuda:
            torch.cuda.synchronize()
            found = torch.cat([self.multiply(way, x, 0) for _ in range(2)][-1], 1).float()
        expected = F.linear(x.float(), self.dense[0].float())
        if self._is_gated(way, len(x)):
            gate, up = expected.split(self.rows, 1)
            expected = F.silu(gate) * up
        return float((found - expected).norm() / expected.norm())

    def microseconds(self, ways: Sequence[Way], x: Tensor) -> dict[Way, float]:
        def rotation(way: Way) -> Callable[[], None]:
            def run() -> None:
                for copy in range(len(self.dense)):
                    self.multiply(way, x, copy)

            return run

        seconds = graphs.graph_seconds({str(way): rotation(way) for way in ways})
        return {way: 1e6 * seconds[str(way)] / len(self.dense) for way in ways}


class Layer:
    def __init__(self, model: str, rotated_bytes: int) -> None:
        hidden, keys, mlp = MODELS[model]
        self.model = model
        self.launcher = selection.launcher_for(0)
        self.projections = {
            "qkv": Projection((hidden, keys, keys), hidden, rotated_bytes),
            "o": Projection((hidden,), hidden, rotated_bytes),
            "gate, up": Projection((mlp, mlp), hidden, rotated_bytes),
            "down": Projection((hidden,), mlp, rotated_bytes),
        }

    def report(self, table: str, tokens: int, ways: Sequence[Way]) -> None:
        """A row for each way. A way that gives a wrong answer is an error, and is not timed."""
        inputs = {
            p: torch.randn(tokens, p.columns, device=p.device).bfloat16()
            for p in self.projections.values()
        }
        launched, variants = self.launcher.device.launched, {}
        for way in ways:
            launched.clear()
            errors = [projection.relative_error(way, x) for projection, x in inputs.items()]
            if not all(error <= MAX_RELATIVE_ERROR for error in errors):
                raise click.ClickException(f"{way} is wrong at {tokens} tokens, by {errors}")
            variants[way] = " ".join(sorted(launched))
        times = [projection.microseconds([CUBLAS, *ways], x) for projection, x in inputs.items()]
        dense_bytes = sum(projection.dense[0].nbytes for projection in inputs)
        totals = {way: sum(time[way] for time in times) for way in (CUBLAS, *ways)}
        for way in ways:
            figures = {"Model": self.model, "Tokens": tokens, "Pipeline": str(way)}
            figures["Dense GB/s"] = dense_bytes / totals[way] / 1e3
            figures |= {"Microseconds": totals[way], "Times cuBLAS": totals[CUBLAS] / totals[way]}
            for name, time in zip(self.projections, times, strict=True):
                figures[name] = time[CUBLAS] / time[way]
            card, backend = self.launcher.device, self.launcher.name
            labels = ("stock", "torch's operators") if way == STOCK else (backend, variants[way])
            gpu_rows.print_row(table, card, *labels, figures)


def report_ceiling(launcher: Launcher, size: int) -> None:
    memory = torch.ones(size // 4, device=gpu_rows.device())
    rate = size / graphs.graph_seconds({"read": memory.sum})["read"]
    gpu_rows.print_row("Reading memory", launcher.device, "torch", "sum", {"GB/s": rate / 1e9})


@click.command(help=__doc__)
@click.option("--toy", is_flag=True, help="Tiny sizes, to try the benchmark itself.")
@click.option("--brief", is_flag=True, help="Only Llama 8B's default kernels, at five sizes.")
@torch.no_grad()
def main(toy: bool, brief: bool) -> None:
    token_counts, rotated_bytes = ((3,), 0) if toy else (TOKENS, ROTATED_BYTES)
    layer = Layer("Toy" if toy else "Llama 8B", rotated_bytes)
    launcher, is_hopper = layer.launcher, layer.launcher.name == "hopper"
    usual = [CHAINED, DIRECT] if is_hopper else [DIRECT]
    for tokens in token_counts[: 5 if brief else None]:
        layer.report("A layer beside cuBLAS", tokens, usual)
    if brief:
        return
    report_ceiling(launcher, 1024 if toy else 2 << 30)
    for tokens in token_counts[:5]:
        kernels = launcher.kernels_to_tune(tokens)[: 1 if toy else None]
        ways = [usual[0]._replace(kernel=kernel) for kernel in kernels]
        ways += [Way("control", is_chained=True)] * is_hopper
        layer.report("Each kernel", tokens, ways)
    others = [Way("full"), STOCK, Way("transcode")]
    others += [Way("exponent")] * ("exponent" in launcher.tiles)
    for tokens in token_counts[:5]:
        layer.report("The other pipelines", tokens, others)
    if not toy:
        layer = Layer("Llama 70B", rotated_bytes)
        for tokens in token_counts[:5]:
            layer.report("A layer beside cuBLAS", tokens, usual)


if __name__ == "__main__":
    main()
