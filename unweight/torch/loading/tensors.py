"""The tensors in a bundle or a safetensors file, which are read only when they are needed."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor, nn

from unweight.bundle.manifest import StoredFile
from unweight.bundle.matrices import StoredMatrix, stored_matrices
from unweight.bundle.reader import Bundle
from unweight.checkpoint.header import Tensor as TensorEntry
from unweight.checkpoint.header import read_header
from unweight.codec import palette
from unweight.codec.layout import Bytes, Layout
from unweight.codec.workers import ordered_map
from unweight.errors import UnweightError
from unweight.files.local import InputFile
from unweight.files.progress import transfer_bar
from unweight.torch.weight.lazy import LazyTensor, implements
from unweight.torch.weight.parameter import CompressedParameter

DTYPES = {
    "BF16": torch.bfloat16,
    "BOOL": torch.bool,
    "C64": torch.complex64,
    "F4": torch.float4_e2m1fn_x2,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}


@dataclass(frozen=True)
class FileMatrix:
    """A dense matrix in a file. It is packed a chunk at a time, as a `StoredMatrix` is."""

    file: InputFile
    offset: int
    source_bytes: int
    layout: Layout
    is_palette = False

    def read(self, to_keep: bool) -> Bytes:
        spans, columns = list(self.layout.cut(self.source_bytes)), self.layout.columns

        def encode(span: slice) -> Bytes:
            rows = self.file.read(self.offset + span.start, span.stop - span.start)
            return palette.encode_rows(rows, columns)

        chunks = ordered_map(encode, spans, torch.get_num_threads())
        return palette.join_payload(chunks, [s.stop - s.start for s in spans], columns)


Matrix = StoredMatrix | FileMatrix


@dataclass(frozen=True)
class StoredTensor:
    """A tensor that lies in a file. Calling it reads the dense values."""

    home: str  # The file or folder, for messages.
    entry: TensorEntry
    size: int

    @property
    def is_matrix(self) -> bool:
        """Whether it is a BF16 matrix, or a stack of them."""
        return self.size > 0 and Layout.of(self.entry.dtype, self.entry.shape).columns > 0

    @property
    def dtype(self) -> torch.dtype:
        if self.entry.dtype not in DTYPES:
            raise self._cannot_hold()
        dtype: torch.dtype = DTYPES[self.entry.dtype]
        return dtype

    def _cannot_hold(self) -> UnweightError:
        name, dtype, shape = self.entry
        return UnweightError(
            f"{self.home}: torch cannot hold {name}, which is {dtype} of shape {shape}"
        )

    @property
    def shape(self) -> tuple[int, ...]:
        """Its shape in torch, which keeps two 4-bit values in each element."""
        _, dtype, shape = self.entry
        if (dtype == "F4" and (not shape or shape[-1] % 2)) or max(shape, default=0) >= 1 << 63:
            raise self._cannot_hold()
        return (*shape[:-1], shape[-1] // 2) if dtype == "F4" else shape

    def __call__(self) -> Tensor:
        shape, dtype = self.shape, self.dtype
        if not self.size:
            return torch.empty(shape, dtype=dtype, device="cpu")
        return self.read_bytes().view(dtype).view(shape)

    def equals(self, other: "StoredTensor") -> bool:
        if self is other or self.entry[1:] != other.entry[1:]:
            return self is other
        return not self.size or torch.equal(self.read_bytes(), other.read_bytes())

    def lazy(self) -> "UnreadTensor":
        return UnreadTensor.of(self, self.entry.shape)

    def read_bytes(self) -> Tensor:
        raise NotImplementedError

    @property
    def matrices(self) -> Sequence[Matrix]:
        """Its one matrix, or each of its experts; or none if they cannot be read apart."""
        raise NotImplementedError


@dataclass(frozen=True)
class BundleTensor(StoredTensor):
    bundle: Bundle
    blob: int
    start: int

    @property
    def _is_whole_blob(self) -> bool:
        return self.size == self.bundle.blob_sizes[self.blob]

    def read_bytes(self) -> Tensor:
        data = torch.from_numpy(self.bundle.read_blob(self.blob, self.entry.name))
        return data if self._is_whole_blob else data[self.start : self.start + self.size].clone()

    def equals(self, other: StoredTensor) -> bool:
        place = self.entry[1:], self.blob, self.start
        if isinstance(other, BundleTensor) and place == (other.entry[1:], other.blob, other.start):
            return True
        return super().equals(other)

    @cached_property
    def matrices(self) -> Sequence[Matrix]:
        if not self._is_whole_blob:
            return []
        rows, columns = self.entry.shape[-2:]
        return stored_matrices(self.bundle, self.blob, self.entry.name, rows, columns) or []


@dataclass(frozen=True)
class FileTensor(StoredTensor):
    file: InputFile
    offset: int

    def read_bytes(self) -> Tensor:
        return torch.from_numpy(self.file.read(self.offset, self.size))

    @cached_property
    def matrices(self) -> Sequence[Matrix]:
        rows, columns = self.entry.shape[-2:]
        size, layout = 2 * rows * columns, Layout.of("BF16", (rows, columns))
        offsets = range(self.offset, self.offset + self.size, size)
        return [FileMatrix(self.file, offset, size, layout) for offset in offsets]


def bundle_tensors(bundle: Bundle, file: StoredFile) -> dict[str, StoredTensor]:
    header, home = bundle.header(file), str(bundle.storage)
    places = {s.tensor: (s.size, blob, start) for s, blob, start in bundle.place(file, header)}
    tensors = ((entry, *places.get(entry, (0, 0, 0))) for entry in header.tensors)
    return {t.name: BundleTensor(home, t, size, bundle, *place) for t, size, *place in tensors}


def expect(tensors: Iterable[StoredTensor]) -> None:
    """Announce the order in which tensors will be read, so that remote ones are fetched ahead."""
    if bundled := [t for t in tensors if isinstance(t, BundleTensor) and t.size]:
        bundled[0].bundle.expect((tensor.blob for tensor in bundled), transfer_bar)


def file_tensors(file: InputFile) -> dict[str, StoredTensor]:
    header, home = read_header(file), str(file.path)
    places = {segment.tensor: (segment.size, segment.offset) for segment in header.segments}
    tensors = ((entry, *places.get(entry, (0, 0))) for entry in header.tensors)
    return {t.name: FileTensor(home, t, size, file, offset) for t, size, offset in tensors}


class UnreadTensor(LazyTensor):
    """A tensor that is still in its file, for a loader to rename, tie and assign."""

    source: Callable[[], Tensor]
    _held: Tensor | None = None

    @classmethod
    def of(
        cls, source: Callable[[], Tensor], shape: Sequence[int], dtype: torch.dtype = torch.bfloat16
    ) -> Self:
        tensor = cls._blank(shape, dtype, torch.device("cpu"))
        tensor.source = source
        return tensor

    def alias(self) -> Self:
        return self.of(self.source, self.shape, self.dtype)

    def read(self) -> Tensor:
        return self.source() if self._held is None else self._held

    def hold(self) -> Tensor:
        self._held = self.read()
        return self._held

    def make_writable(self) -> Tensor:
        raise UnweightError("the model's own code writes to a weight while it is being loaded")


class StreamedTensor(UnreadTensor):
    """One that is read when it is indexed, as safetensors' slices are."""

    def __getitem__(self, index: Any) -> Tensor:
        return self.read()[index]


class WritableTensor(UnreadTensor):
    """One that a module's hooks may change. It is then read, and its aliases see the change."""

    _source: list[Callable[[], Tensor]]  # A cell, which the aliases share.

    @property
    def source(self) -> Callable[[], Tensor]:
        return self._source[0]

    @source.setter
    def source(self, source: Callable[[], Tensor]) -> None:
        self._source = [source]

    def alias(self) -> Self:
        alias = super().alias()
        alias._source = self._source
        return alias

    def read(self) -> Tensor:
        return self.source()

    def hold(self) -> Tensor:
        return self.make_writable()  # Whoever has its address can write there.

    def make_writable(self) -> Tensor:
        dense = self.read()
        self._source[0] = lambda: dense
        return dense

    def _set_data(self, value: Tensor) -> None:
        if (value.shape, value.dtype) != (self.shape, self.dtype):
            raise UnweightError("the model's own code resizes or casts a weight as it is loaded")
        dense = value.make_writable() if isinstance(value, LazyTensor) else value.detach()
        self.source = lambda: dense


@dataclass(frozen=True)
class Joined:
    """The source of a stack or a concatenation of unread tensors."""

    join: Any
    sources: tuple[Callable[[], Tensor], ...]
    dim: int

    def __call__(self) -> Tensor:
        joined: Tensor = self.join([source() for source in self.sources], self.dim)
        return joined


def _joining(join: Any) -> Callable[..., Any]:
    """A handler that joins unread tensors, so that experts are merged without being read."""

    def handler(tensors: Sequence[Any], dim: int = 0) -> Any:
        if not all(isinstance(t, UnreadTensor) and t.dtype is torch.bfloat16 for t in tensors):
            return NotImplemented
        shape = join([torch.empty(tensor.shape, device="meta") for tensor in tensors], dim).shape
        sources = tuple(tensor.source for tensor in tensors)
        return type(tensors[0]).of(Joined(join, sources, dim % len(shape)), shape)

    return handler


implements(torch.ops.aten.stack.default)(_joining(torch.stack))
implements(torch.ops.aten.cat.default)(_joining(torch.cat))


def read_remaining(model: nn.Module) -> None:
    """Read the tensors that were left in their files, keeping tied ones tied."""
    dense: dict[Tensor, Tensor] = {}
    for module in model.modules():
        for name, tensor in (vars(module) | module._parameters | module._buffers).items():
            if not isinstance(tensor, LazyTensor) or isinstance(tensor, CompressedParameter):
                continue
            if tensor.packed_store():  # It is a view of a compressed weight.
                continue
            if tensor not in dense:
                value, is_parameter = tensor.read(), name in module._parameters
                dense[tensor] = nn.Parameter(value, tensor.requires_grad) if is_parameter else value
            setattr(module, name, dense[tensor])
