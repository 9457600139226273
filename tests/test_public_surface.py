"""Everything listed here is promised. A change may add to these lists, and nothing else."""

import inspect
import tomllib
from pathlib import Path

import click
from commands import every_command

import unweight
from unweight.serve.app import ChatServer

SIGNATURES = {
    "DeviceMatrix": "(weights, device=0)",
    "DeviceMatrix.multiply": "(self, x, out, bias=None)",
    "Linear.from_linear": "(linear, resident='palette', exact=False)",
    "Linear.forward": "(self, input)",
    "WeightReceiver": "()",
    "WeightReceiver.receive": "(self, path)",
    "WeightSender": "(folder)",
    "WeightSender.send": "(self, tensors, whole=False)",
    "compress": "(model, output=None, *, purpose='distribution', base=None, force=False)",
    "compress_model": "(model, resident='palette', exact=False)",
    "decode": "(blob, out=None, threads=None)",
    "decompress": "(bundle, output=None, *, base=None, force=False)",
    "decompress_model": "(model)",
    "enable_auto_loading": "()",
    "encode": "(array, threads=None)",
    "explain": "(model)",
    "from_pretrained": "(bundle, resident='palette', exact=False, plan=None, *, base=None, "
    "**kwargs)",
    "iter_tensors": "(bundle, **options)",
    "load_model": "(model, bundle, resident='palette', exact=False, plan=None, *, device=None, "
    "strict=True, **options)",
    "verify": "(bundle, model=None, *, base=None, min_reduction=None, max_size=None)",
}
LOADING = "--exact --resident --device --plan --threads --base --revision"
ANSWER = "--max-new-tokens --system --temperature --top-p --seed"
COMMANDS = {
    "compress": "model -o --output --for --base --only --config --threads "
    "--revision --force --json",
    "verify": "bundle model --min-reduction --max-size --base --logits --revision --json",
    "decompress": "bundle -o --output --base --file --salvage --revision --force --json",
    "inspect": "path --tensors --revision --json",
    "store add": "folder models --name --json",
    "store list": "folder --json",
    "store verify": "folder --json",
    "store remove": "folder names --json",
    "generate": f"bundle prompt {ANSWER} {LOADING} --json",
    "chat": f"bundle {ANSWER} {LOADING}",
    "serve": f"bundle --host --port --api-key {LOADING}",
    "tune": "bundle --batch-sizes -o --output --memory-budget --device --revision --force --json",
    "bench": "--shape --batch-sizes --threads --device --json",
    "doctor": "--json",
    "compile": "--arch -o --output --json",
}
EXTRAS = {"torch", "s3", "serve", "diffusers", "cuda", "cupy"}


def signature(name):
    found = unweight
    for part in name.split("."):
        found = getattr(found, part)
    parameters = inspect.signature(found).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


def test_names_and_signatures():
    assert set(unweight.__all__) == {
        "UnweightError",
        *(name.partition(".")[0] for name in SIGNATURES),
    }
    assert {name: signature(name) for name in SIGNATURES} == SIGNATURES
    assert issubclass(unweight.UnweightError, Exception)


def test_commands_and_flags():
    found = {
        name: " ".join(o for p in command.params for o in p.opts)
        for name, command in every_command().items()
    }
    assert found == COMMANDS
    choices = {
        p.opts[0]: list(p.type.choices)
        for c in every_command().values()
        for p in c.params
        if isinstance(p.type, click.Choice)
    }
    assert choices == {
        "--for": ["distribution", "inference", "archive"],
        "--only": ["mlp"],
        "--resident": ["palette", "huffman"],
    }


def test_extras():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    assert set(project["optional-dependencies"]) == EXTRAS


def test_an_errors_fields():
    error = unweight.UnweightError("is empty", path="model")
    assert (str(error), error.code) == ("model: is empty", "bad_input")


def test_routes():
    routes = {(*route.methods, route.path) for route in ChatServer(None, "").app.routes}
    assert routes == {
        ("GET", "/health"),
        ("GET", "/v1/models"),
        ("GET", "/v1/models/{name:path}"),
        ("POST", "/v1/chat/completions"),
    }
