import subprocess
import sys

SCRIPT = """
import sys
from importlib.metadata import entry_points

(entry,) = entry_points(group="vllm.general_plugins", name="unweight")
register = entry.load()
assert "torch" not in sys.modules

from vllm.distributed.weight_transfer import WeightTransferEngineFactory
from vllm.engine.arg_utils import EngineArgs  # As vLLM has, before it loads a plug-in.
from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS
from vllm.model_executor.model_loader import BaseModelLoader

before, create_model = set(sys.modules), BaseModelLoader.create_model
register()
register()
assert QUANTIZATION_METHODS.count("unweight") == 1
assert "unweight" in WeightTransferEngineFactory._registry
assert BaseModelLoader.create_model is create_model
assert set(sys.modules) - before == {
    *(f"unweight.integrations.vllm.{name}" for name in ("config", "loader", "remote")),
    "unweight.files",
    "unweight.files.urls",
}, set(sys.modules) - before
assert "unweight._native" not in sys.modules
"""


def test_it_imports_little_changes_nothing_and_may_run_twice(tmp_path):
    result = subprocess.run(
        [sys.executable, "-c", SCRIPT], capture_output=True, text=True, cwd=tmp_path
    )
    assert result.returncode == 0, result.stderr
    assert "already registered" not in result.stdout
