"""Runs the examples in the README and the docs, in order and in one folder, on a real model."""

import contextlib
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from commands import every_command

from unweight.cli import main
from unweight.plans import read_plan
from unweight.tuning import linear_bench, search, tuner
from unweight.tuning.timing import median_seconds

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BESIDE_CODE = [ROOT / folder / "README.md" for folder in ("csrc/cpu", "unweight/cuda", "tests/ptx")]
NOT_RUN = "# Needs "  # Such as "# Needs a GPU."


def blocks(page):
    return re.findall(r"(?ms)^```(\w*)\n(.*?)^```", page.read_text())


def wording(line):
    """A line without its figures and paths, which depend on the machine and the encoder."""
    return re.sub(r"(?<!\S)/\S+|\d[\d.,]*", "#", line).split()


class Reader:
    """Does what a reader of a page would do."""

    def __init__(self, cli, cleanup):
        self.cli, self.cleanup, self.names, self.url = cli, cleanup, {}, None

    def sh(self, text):
        for line in text.splitlines():
            words = shlex.split(line, comments=True)
            if words[:2] == ["unweight", "serve"]:
                self.serve(words)
            elif words[0] == "unweight":
                self.cli(*words[1:])
            elif words[0] != "vllm":  # It has a venv and tests of its own.
                assert_is_the_projects_own(words)

    def console(self, text):
        """Each line that is shown must be printed, in that order. "..." stands for others."""
        for command, shown in re.findall(r"(?m)^\$ (.*)\n((?:(?!\$).*\n)*)", text):
            program, *arguments = shlex.split(command)
            assert program == "unweight"
            printed = map(wording, self.cli(*arguments).output.splitlines())
            for line in shown.splitlines():
                assert line == "..." or wording(line) in printed, f"{command}: {line}"

    def serve(self, words):
        command = [sys.executable, "-m", *words, "--port", "0"]
        server = self.cleanup.enter_context(
            subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
        )
        self.cleanup.callback(server.terminate)
        self.url = next(line for line in server.stderr if "Serving" in line).split()[-1]

    def python(self, text):
        if "tp_plan" not in text:
            return exec(text.replace("http://127.0.0.1:8000/v1", str(self.url)), self.names)
        Path("run.py").write_text(text)
        loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        subprocess.run(
            [
                sys.executable,
                "-m",
                "torch.distributed.run",
                "--nproc-per-node=2",
                *loopback,
                "run.py",
            ],
            check=True,
        )

    def toml(self, text):
        Path("example.toml").write_text(text)
        assert read_plan(Path("example.toml")).batches
        self.cli("generate", "smol", "Hello", "--max-new-tokens", 2, "--plan", "example.toml")

    def yaml(self, text):
        self.sh("\n".join(re.findall(r"- run: (unweight .*)", text)))


def assert_is_the_projects_own(words):
    """Installing, testing and benchmarking cannot run inside a test, so they are looked up."""
    if words[:2] == ["pip", "install"]:
        extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
            "optional-dependencies"
        ]
        assert set(re.findall(r"\w+", words[2])) <= set(extras)
    else:
        script = next(word for word in words if re.match(r"(scripts|benchmarks|\.ci)/", word))
        assert (ROOT / script).is_file()


@pytest.fixture(scope="module")
def bundle(real_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("docs") / "smol"
    main(["compress", str(real_model), "-o", str(folder)], standalone_mode=False)
    return folder


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
@pytest.mark.slow
def test_examples(
    cli, page, bundle, real_model, monkeypatch, tmp_path, stock_loaders_restored, request
):
    if "HuggingFaceTB/SmolLM2-135M " in page.read_text():
        request.getfixturevalue("real_base")
    if "-o smol" not in re.findall(r"-o \S+", page.read_text()):  # If so, it makes it itself.
        shutil.copytree(bundle, "smol")
    (tmp_path / "model").symlink_to(real_model)
    (tmp_path / "configs").symlink_to(ROOT / "configs")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    # The model is cached by now, and PEFT would ask the Hub about a local folder.
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    # Only the number of repetitions is cut.
    monkeypatch.setattr(linear_bench, "COLD_BYTES", 1)
    monkeypatch.setattr(linear_bench, "median_seconds", lambda rivals, _: median_seconds(rivals, 1))
    for module, name in (
        (search, "SCREENING_ROUNDS"),
        (search, "CONFIRMING_ROUNDS"),
        (search, "MAX_SWEEPS"),
        (tuner, "FINAL_ROUNDS"),
    ):
        monkeypatch.setattr(module, name, 1)
    with contextlib.ExitStack() as cleanup:
        reader = Reader(cli, cleanup)
        for language, text in blocks(page):
            if language and not text.startswith(NOT_RUN):
                getattr(reader, language)(text)


def test_the_synopsis_has_every_command_and_flag():
    (synopsis,) = (text for language, text in blocks(ROOT / "docs/commands.md") if not language)
    listed = {
        re.match(r"unweight ([a-z ]*[a-z])", line)[1]: set(
            re.findall(r"(?<!\w)--?[a-z][a-z-]*", line)
        )
        for line in synopsis.splitlines()
    }
    flags = {
        name: {p.opts[0] for p in c.params if p.opts[0][0] == "-"}
        for name, c in every_command().items()
    }
    assert listed == {name: found - {"--json", "--revision"} for name, found in flags.items()}


@pytest.mark.parametrize(
    "page",
    [*PAGES, ROOT / "CHANGELOG.md", *BESIDE_CODE],
    ids=lambda page: page.relative_to(ROOT).as_posix(),
)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_readme_leads_to_every_page():
    linked = set(re.findall(r"\]\(docs/([\w-]+\.md)", PAGES[0].read_text()))
    assert linked == {page.name for page in PAGES[1:]}
