import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import unweight
from unweight.cuda.memory import Allocation
from unweight.cuda.selfcheck.trial import to_floats

from samples import gaussian, with_outliers

WEIGHTS, X, BIAS = with_outliers(130, 136), gaussian(2, 3, 136), gaussian(130)


def assert_right(out):
    expected = to_floats(X) @ to_floats(WEIGHTS).T + to_floats(BIAS)
    np.testing.assert_allclose(
        to_floats(out).reshape(expected.shape), expected, rtol=2**-8, atol=1e-6
    )


@pytest.fixture
def array(executor, trusted_kernels):
    def upload(bits, **changes):
        memory = Allocation.upload(executor.device, bits)
        face = {"shape": bits.shape, "typestr": "<u2", "data": (memory.address, False), "stream": 5}
        return SimpleNamespace(__cuda_array_interface__=face | changes, memory=memory)

    return upload


@pytest.mark.slow
def test_any_cuda_array_on_its_own_stream(array, executor):
    out = array(np.zeros((2, 3, 130), np.uint16), typestr="|V2")
    assert unweight.DeviceMatrix(WEIGHTS).multiply(array(X), out, array(BIAS)) is out
    assert_right(out.memory.download())
    assert executor.stand_in.launches == [("matmul", 5, True)]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"typestr": "<f2"}, "x must hold BF16"),
        ({"shape": (2, 3, 128)}, "x must have the shape"),
        ({"shape": (6, 136)}, "out must have the shape"),
        ({"strides": (272, 544, 2)}, "x must be contiguous"),
        ({"data": (2, False)}, "multiple of 16 bytes"),
        ({"stream": 6}, "different streams"),
    ],
)
def test_bad_arrays(array, changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        unweight.DeviceMatrix(WEIGHTS).multiply(array(X, **changes), array(gaussian(2, 3, 130)))


def test_it_needs_no_torch():
    script = "import sys, unweight; unweight.DeviceMatrix; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-P", "-c", script]).returncode == 0


@pytest.mark.gpu
def test_cupy(gpu):
    cupy = pytest.importorskip("cupy", reason="needs the [cupy] extra")
    with cupy.cuda.Stream(non_blocking=True):
        x, bias, out = cupy.asarray(X), cupy.asarray(BIAS), cupy.empty((2, 3, 130), cupy.uint16)
        assert_right(unweight.DeviceMatrix(WEIGHTS).multiply(x, out, bias).get())
