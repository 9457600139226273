"""A bundle's tensors, as torch sees them."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

from unweight.bundle.header import Tensor as TensorEntry
from unweight.bundle.manifest import StoredFile
from unweight.bundle.payloads import StoredMatrix, stored_matrices
from unweight.bundle.reader import Bundle
from unweight.codec.layout import Layout
from unweight.errors import UnweightError
from unweight.torch.lazy import LazyTensor

_DTYPES = {
    "BF16": torch.bfloat16,
    "BOOL": torch.bool,
    "C64": torch.complex64,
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
class StoredTensor:
    """Calling it reads the dense tensor."""

    bundle: Bundle
    entry: TensorEntry
    size: int = 0  # An empty tensor has no blob.
    blob: int = 0
    start: int = 0
    is_in_bundle = True

    @property
    def is_matrix(self) -> bool:
        """Or a stack of them."""
        return self.size > 0 and Layout.of(self.entry.dtype, self.entry.shape).columns > 0

    @property
    def _is_whole_blob(self) -> bool:
        return self.size == self.bundle.blob_sizes[self.blob]

    def __call__(self) -> Tensor:
        name, dtype, shape = self.entry
        if dtype not in _DTYPES or max(shape, default=0) >= 1 << 63:
            raise UnweightError(
                f"{self.bundle.folder}: torch cannot hold {name}, which is {dtype} of shape {shape}"
            )
        if not self.size:
            return torch.empty(shape, dtype=_DTYPES[dtype], device="cpu")
        return self._bytes().view(_DTYPES[dtype]).view(shape)

    def _bytes(self) -> Tensor:
        data = torch.from_numpy(self.bundle.read_blob(self.blob, self.entry.name))
        return data if self._is_whole_blob else data[self.start : self.start + self.size].clone()

    def equals(self, other: "StoredTensor") -> bool:
        if self.entry[1:] != other.entry[1:]:
            return False
        is_same_place = (self.blob, self.start) == (other.blob, other.start)
        return is_same_place or torch.equal(self._bytes(), other._bytes())

    def lazy(self) -> LazyTensor:
        return LazyTensor(self, self.entry.shape, torch.bfloat16, torch.device("cpu"))

    @cached_property
    def matrices(self) -> list[StoredMatrix] | None:
        """Its one matrix, or each of its experts, unless it shares chunks with something else."""
        if not self._is_whole_blob:
            return None
        rows, columns = self.entry.shape[-2:]
        return stored_matrices(self.bundle, self.blob, self.entry.name, rows, columns)


def stored_tensors(bundle: Bundle, file: StoredFile) -> dict[str, StoredTensor]:
    header = bundle.header(file)
    places = {s.tensor: (s.size, blob, start) for s, blob, start in bundle.place(file, header)}
    return {t.name: StoredTensor(bundle, t, *places.get(t, ())) for t in header.tensors}


def materialize(model: nn.Module) -> None:
    """Read the tensors that were left in the bundle, keeping tied ones tied."""
    dense: dict[Tensor, Tensor] = {}
    for module in model.modules():
        tensors = [*module._parameters.items(), *module._buffers.items()]
        for name, tensor in tensors:
            if not isinstance(tensor, LazyTensor):
                continue
            if tensor not in dense:
                value = tensor.source()
                is_parameter = name in module._parameters
                dense[tensor] = nn.Parameter(value, tensor.requires_grad) if is_parameter else value
            setattr(module, name, dense[tensor])
