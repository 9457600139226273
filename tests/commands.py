"""The commands of the CLI."""

from unweight.cli import main


def every_command(group=main, prefix=""):
    """Each command that does something, by the words that call it."""
    found = {}
    for name, command in group.commands.items():
        is_group = hasattr(command, "commands")
        found |= every_command(command, f"{name} ") if is_group else {prefix + name: command}
    return found
