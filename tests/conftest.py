import json
from collections import defaultdict
from contextlib import suppress

import hypothesis
import numpy as np
import psutil
import pytest
from click.testing import CliRunner
from huggingface_hub import constants
from huggingface_hub.utils import disable_progress_bars

from unweight import UnweightError, _native
from unweight.checkpoint import hub
from unweight.checkpoint.header import read_header
from unweight.cli import main
from unweight.files.local import InputFile

from mock_bucket import MockBucket
from mock_hub import MockHub
from samples import REAL_MODEL, model_files, write_folder

# The fixtures that these tests take hold no state that one example could leave for the next.
hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, suppress_health_check=list(hypothesis.HealthCheck)
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--all-architectures",
        action="store_true",
        help="compare every causal architecture of transformers with dense, and not a sample",
    )


def pytest_terminal_summary(terminalreporter):
    """Lists the path that each architecture took."""
    paths = defaultdict(list)
    for report in terminalreporter.stats.get("passed", ()):
        if path := dict(report.user_properties).get("path"):
            paths[path].append(report.nodeid.partition("[")[2].rstrip("]"))
    for path, kinds in paths.items():
        terminalreporter.write_line(f"{len(kinds)} took the {path} path: {' '.join(sorted(kinds))}")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """Kills the processes that a test has started, if it fails before it could end them."""
    earlier = set(psutil.pids())
    try:
        return (yield)
    except BaseException:
        for child in psutil.Process().children(recursive=True):
            if child.pid not in earlier:
                with suppress(psutil.NoSuchProcess):
                    child.kill()
        raise


@pytest.fixture(autouse=True)
def offline(request, monkeypatch):
    """Only the tests that take a real model, in a fixture named real_*, may ask the Hub."""
    if not any(name.startswith("real_") for name in request.fixturenames):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


@pytest.fixture(autouse=True)
def our_own_kernels(monkeypatch):
    """On any processor. The tests of the path for AMX turn it on."""
    monkeypatch.setattr("unweight.torch.backends.cpu.HAS_AMX", False)


@pytest.fixture(params=_native.available_isas())
def isa(request):
    _native.use_isa(request.param)
    yield request.param
    _native.use_isa(_native.available_isas()[0])


@pytest.fixture(params=["distribution", "inference"])
def purpose(request):
    return request.param


@pytest.fixture(params=["palette", "huffman"])
def resident(request):
    return request.param


class Cli:
    def __call__(self, *args, status=0):
        result = CliRunner().invoke(main, [str(arg) for arg in args], catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    def json(self, *args, status=0):
        return json.loads(self(*args, "--json", status=status).stdout)

    def error(self, *args):
        """The one line that a refused command prints."""
        result = self(*args, status=1)
        assert result.stdout == ""
        (line,) = result.stderr.splitlines()
        return line


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Runs `unweight` in an empty working folder."""
    monkeypatch.chdir(tmp_path)
    return Cli()


@pytest.fixture
def mock_hub(monkeypatch, tmp_path):
    """The real client, with an empty cache and no token, pointed at a mock."""
    server = MockHub()
    for name, value in {
        "ENDPOINT": server.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_TOKEN_PATH": str(tmp_path / "token"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.delenv("HF_TOKEN", raising=False)
    disable_progress_bars()
    yield server
    server.stop()


@pytest.fixture(scope="session")
def bucket_server():
    server = MockBucket()
    yield server
    server.stop()


@pytest.fixture
def bucket(bucket_server, monkeypatch, tmp_path):
    """An empty bucket on loopback, which is all that the real client can reach."""
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: tmp_path / "cache" / name)
    with bucket_server.in_use():
        yield bucket_server


@pytest.fixture
def fresh_compiler():
    """torch compiles a function only a few times, and would count those of earlier tests."""
    import torch

    torch.compiler.reset()


@pytest.fixture
def stock_loaders_restored(monkeypatch):
    """Undoes `enable_auto_loading` when the test ends."""
    from unweight.integrations import auto_loading

    def patch(owner, method, load, stock=auto_loading._patch):
        monkeypatch.setattr(owner, method, vars(owner)[method])
        stock(owner, method, load)

    monkeypatch.setattr(auto_loading, "_patch", patch)


def _fetched(name):
    try:
        return hub.locate(name).path
    except UnweightError as error:
        pytest.skip(f"the model cannot be fetched: {error}")


@pytest.fixture(scope="session")
def real_model():
    """A trained model's folder. It is fetched from the Hub on the first run."""
    return _fetched(REAL_MODEL)


@pytest.fixture(scope="session")
def real_base():
    """The model that `real_model` was fine-tuned from."""
    return _fetched(REAL_MODEL.removesuffix("-Instruct"))


@pytest.fixture(scope="session")
def real_moe():
    return _fetched("ibm-granite/granite-3.1-1b-a400m-instruct")


@pytest.fixture(scope="session")
def real_weights(real_model):
    """Its tensors, as bit patterns."""
    path = real_model / "model.safetensors"
    segments = [s for s in read_header(InputFile(path)).segments if s.tensor]
    return {s.label: np.memmap(path, np.uint16, "r", s.offset, s.tensor.shape) for s in segments}


@pytest.fixture
def model(tmp_path):
    return write_folder(tmp_path / "model", model_files())


@pytest.fixture
def bundle(cli, model, purpose, tmp_path):
    cli("compress", model, "--for", purpose, "-o", "bundle")
    return tmp_path / "bundle"
