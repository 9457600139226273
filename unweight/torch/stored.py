"""A bundle's tensors, as torch sees them."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from unweight.bundle.header import Tensor as TensorEntry
from unweight.bundle.manifest import StoredFile
from unweight.bundle.reader import Bundle
from unweight.errors import UnweightError
from unweight.torch.lazy import LazyTensor
from unweight.torch.matrix import PackedMatrix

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
    blob: int | None  # An empty tensor has none.

    def __call__(self) -> Tensor:
        name, dtype, shape = self.entry
        if dtype not in _DTYPES:
            raise UnweightError(f"{self.bundle.folder}: torch cannot hold {name}, which is {dtype}")
        if self.blob is None:
            return torch.empty(shape, dtype=_DTYPES[dtype], device="cpu")
        data = torch.from_numpy(self.bundle.read_blob(self.blob, name))
        return data.view(_DTYPES[dtype]).view(shape)

    def packed(self, device: torch.device, resident: str) -> PackedMatrix:
        assert self.blob is not None
        rows, columns = self.entry.shape
        to_keep = device.type == "cpu" and resident == "palette"
        payload = self.bundle.read_payload(self.blob, self.entry.name, columns, to_keep)
        return PackedMatrix(torch.from_numpy(payload), rows, columns).place(device, resident)

    def for_loading(self) -> Tensor:
        """A BF16 matrix stays in the bundle until it is known whether it can stay compressed."""
        if self.entry.dtype == "BF16" and len(self.entry.shape) == 2 and self.blob is not None:
            return LazyTensor(self, self.entry.shape, torch.bfloat16, torch.device("cpu"))
        return self()


def stored_tensors(bundle: Bundle, file: StoredFile) -> dict[str, StoredTensor]:
    header = bundle.header(file)
    blobs = {s.tensor: blob for s, blob in zip(header.segments, file.blobs, strict=True)}
    return {entry.name: StoredTensor(bundle, entry, blobs.get(entry)) for entry in header.tensors}


def pack(weight: Tensor, device: torch.device, resident: str) -> PackedMatrix:
    """Straight from the bundle if the weight is still there, with no dense copy."""
    if isinstance(weight, LazyTensor) and isinstance(weight.source, StoredTensor):
        return weight.source.packed(device, resident)
    return PackedMatrix.from_dense(weight).place(device, resident)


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
