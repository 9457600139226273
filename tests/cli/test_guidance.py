"""The examples in each command's help, and shell completion."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import click
import pytest
from click.shell_completion import BashComplete
from commands import every_command

from unweight.cli import main

COMMANDS = every_command()


@pytest.mark.parametrize("name", ["", "store", *COMMANDS])
def test_help_ends_with_an_example_that_parses(cli, name):
    help_text = cli(*name.split(), "--help").stdout
    *_, purpose, lines = help_text.rstrip().split("\n\n")
    assert purpose.startswith("  Example. ")
    for line in lines.splitlines():
        command = next(known for known in COMMANDS if line.strip().startswith(f"unweight {known}"))
        assert command.startswith(name)
        args = shlex.split(line.partition(" > ")[0])[1 + len(command.split()) :]
        COMMANDS[command].make_context(command, args)


def complete(*words):
    found = BashComplete(main, {}, "unweight", "").get_completions(list(words[:-1]), words[-1])
    return [item.value if item.type == "plain" else item.type for item in found]


@pytest.mark.parametrize("name", COMMANDS)
def test_every_option_and_path_completes(name):
    assert "--help" in complete(*name.split(), "--")
    before = name.split()
    for parameter in COMMANDS[name].params:
        if isinstance(parameter, click.Argument) and parameter.name not in ("prompt", "names"):
            assert complete(*before, "sm") == ["file"]
            before.append("smol")
        elif parameter.metavar in ("FILE", "DIR", "BUNDLE", "BASE"):
            assert complete(*name.split(), parameter.opts[0], "") == ["file"]


@pytest.mark.skipif(sys.platform != "linux", reason="macOS ships a bash that is too old")
def test_the_documented_line_sets_up_bash():
    page = (Path(__file__).parents[2] / "docs" / "commands.md").read_text()
    script = f"""{re.search(r"`(eval .*bash_source.*)`", page)[1]}
    COMP_WORDS=(unweight compress model --for inf) COMP_CWORD=4
    $(complete -p unweight | grep -o '_unweight[a-z_]*') unweight
    echo "${{COMPREPLY[@]}}" """
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    command = ["bash", "-c", script]
    assert subprocess.check_output(command, env=os.environ | {"PATH": path}) == b"inference\n"
