"""The GPU backend: torch's memory and streams around whichever launcher the card gets."""

import torch
import torch.nn.functional as F
from torch import Tensor

from unweight.cuda import selection
from unweight.cuda.launchers import Launcher
from unweight.cuda.tiles import INPUT_ALIGNMENT, Product, TiledMatrix, pack_tiles
from unweight.errors import UnweightError

PAYLOAD_DTYPE = torch.int32

# For each device and stream, outside a graph capture and inside: the capture and its counters.
_arrivals: dict[tuple[int, int, bool], tuple[int, Tensor]] = {}


def launcher_and_stream(device: torch.device) -> tuple[Launcher, int]:
    if device.type != "cuda":
        raise UnweightError(
            f"weights packed for a GPU are on {device}; move their module with .to()"
        )
    stream = torch.cuda.current_stream(device)
    return selection.launcher_for(stream.device_index), stream.cuda_stream


def from_host(payload: Tensor, rows: int, columns: int, device: torch.device) -> Tensor:
    launcher_and_stream(device)  # The self-check and the loading happen now, not in a forward pass.
    if not rows * columns:
        return torch.empty(0, dtype=PAYLOAD_DTYPE, device=device)
    tiles = pack_tiles(payload.numpy(), rows, columns, torch.get_num_threads())
    return torch.from_numpy(tiles).view(PAYLOAD_DTYPE).to(device)


def decode(payload: Tensor, rows: int, columns: int) -> Tensor:
    launcher, stream = launcher_and_stream(payload.device)
    matrix = TiledMatrix(payload.data_ptr(), rows, columns)
    out = payload.new_empty((rows, matrix.dense_stride), dtype=torch.bfloat16)
    if out.numel():
        launcher.decode(matrix, out.data_ptr(), stream)
    return _trim(out, columns)


def gather(payload: Tensor, rows: int, columns: int, indices: Tensor) -> Tensor:
    launcher, stream = launcher_and_stream(payload.device)
    matrix, indices = TiledMatrix(payload.data_ptr(), rows, columns), indices.long().contiguous()
    out = payload.new_empty((*indices.shape, matrix.dense_stride), dtype=torch.bfloat16)
    if out.numel():
        launcher.gather(matrix, indices.data_ptr(), indices.numel(), out.data_ptr(), stream)
    return _trim(out, columns)


def multiply(
    payload: Tensor, rows: int, columns: int, x: Tensor, bias: Tensor | None
) -> Tensor | None:
    launcher, stream = launcher_and_stream(payload.device)
    tokens = x.numel() // columns
    if x.dtype is not torch.bfloat16 or tokens > launcher.most_fused_tokens:
        return None
    address = payload.data_ptr()
    matrix = TiledMatrix(address, rows, columns)
    if matrix.input_stride != columns:
        x = F.pad(x, (0, matrix.input_stride - columns))
    if not x.is_contiguous() or x.data_ptr() % (2 * INPUT_ALIGNMENT):
        x = x.clone(memory_format=torch.contiguous_format)
    out = x.new_empty((*x.shape[:-1], matrix.output_stride))
    # The previous kernel may have just made this payload, by a copy, so its first product does not
    # start early. A copy inherits the mark but not the address.
    is_settled = vars(payload).get("used_at") == address
    vars(payload)["used_at"] = address
    bias_address = 0 if bias is None else bias.data_ptr()
    product = Product(matrix, x.data_ptr(), tokens, bias_address, out.data_ptr(), is_settled)
    launcher.multiply(product, stream, Workspace(launcher, payload, stream))
    return _trim(out, rows)


def _trim(padded: Tensor, width: int) -> Tensor:
    return padded if padded.shape[-1] == width else padded[..., :width].contiguous()


class Workspace:
    """Scratch from torch's allocator, which keeps the order of streams and graphs for us."""

    def __init__(self, launcher: Launcher, beside: Tensor, stream: int) -> None:
        self._device, self._beside, self._stream = launcher.device, beside, stream

    def partial_sums(self, size: int) -> int:
        self._sums = self._beside.new_empty(size, dtype=torch.uint8)
        return self._sums.data_ptr()

    def arrivals(self, size: int) -> int:
        # A graph may be replayed on any stream, so it gets counters of its own, and zeroes them.
        capture = self._device.capture_id(self._stream)
        key = self._device.ordinal, self._stream, bool(capture)
        if key not in _arrivals or _arrivals[key][0] != capture:
            _arrivals[key] = capture, self._beside.new_zeros(size, dtype=torch.uint8)
        self._counters = _arrivals[key][1]
        return self._counters.data_ptr()
