"""The major version of CUDA that kernels are compiled for.

A driver loads code from any compiler of its own major version or an earlier one. A CUDA build of
torch pins cuda-bindings to the version that it needs, so a driver that runs torch suits that one.
"""

import importlib.metadata

from unweight.cuda.build.binaries import missing_extra
from unweight.errors import UnweightError


def major_version() -> int:
    try:
        return int(importlib.metadata.version("cuda-bindings").partition(".")[0])
    except importlib.metadata.PackageNotFoundError:
        raise missing_extra("cuda-bindings") from None


def check_driver(driver_version: int) -> None:
    """Raise unless the driver can load our kernels. One for CUDA 12.8 has the version 12080."""
    if (wanted := major_version()) > (found := driver_version // 1000):
        raise UnweightError(
            f"CUDA: the driver is for CUDA {found} and cuda-bindings is for {wanted}; "
            f"update the driver, or install cuda-bindings {found} and its NVRTC"
        )
