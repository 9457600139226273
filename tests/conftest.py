import json

import pytest
from click.testing import CliRunner

from unweight import _native
from unweight.cli import main

from samples import model_files, write_folder


@pytest.fixture(params=_native.available_isas())
def isa(request):
    _native.use_isa(request.param)
    yield request.param
    _native.use_isa(_native.available_isas()[0])


@pytest.fixture(params=["distribution", "inference"])
def purpose(request):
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
def model(tmp_path):
    return write_folder(tmp_path / "model", model_files())


@pytest.fixture
def bundle(cli, model, purpose, tmp_path):
    cli("compress", model, "--for", purpose, "-o", "bundle")
    return tmp_path / "bundle"
