"""What guides a person at the keyboard: the example that ends each help, and Tab on paths."""

import click
from click.shell_completion import CompletionItem

_COMPRESS = "unweight compress HuggingFaceTB/SmolLM2-135M-Instruct -o smol"
_GENERATE = 'unweight generate smol "Why is the sky blue?"'
# For each command, what the example is for, and then its lines.
_EXAMPLES = {
    "unweight": ["Compress a model, then ask it a question", _COMPRESS, _GENERATE],
    "compress": ["Compress a model from the Hub into the folder smol", _COMPRESS],
    "verify": [
        "Check that smol restores my-model, and is at least 30% smaller",
        "unweight verify smol my-model --min-reduction 30",
    ],
    "decompress": [
        "Restore the original files into the folder my-model",
        "unweight decompress smol -o my-model",
    ],
    "inspect": ["See how much a model would shrink", "unweight inspect my-model"],
    "store": [
        "Keep a model and two checkpoints in the folder models",
        "unweight store add models my-model run/checkpoint-500 run/checkpoint-1000",
    ],
    "store add": [
        "Add a fine-tune under a name of its own",
        "unweight store add models run/final --name my-model-v2",
    ],
    "store list": ["See what each entry costs", "unweight store list models"],
    "store verify": ["Check a copy before relying on it", "unweight store verify backup/models"],
    "store remove": ["Drop an old checkpoint", "unweight store remove models checkpoint-500"],
    "generate": ["Ask one question", _GENERATE],
    "chat": [
        "Talk with a model that keeps its answers short",
        'unweight chat smol --system "Be brief."',
    ],
    "serve": [
        "Answer OpenAI clients at http://127.0.0.1:8000/v1",
        "unweight serve smol --port 8000",
    ],
    "tune": [
        "Find the fastest way to answer one person, and save it",
        "unweight tune smol --batch-sizes 1 -o plan.toml",
    ],
    "bench": [
        "Time a 4096 x 4096 layer on one token, and on 64",
        "unweight bench --shape 4096x4096 --batch-sizes 1,64",
    ],
    "doctor": ["Save the findings for a bug report", "unweight doctor --json > doctor.json"],
    "compile": [
        "Build the kernels for an H100 into the folder kernels",
        "unweight compile --arch sm_90a -o kernels",
    ],
}
_LOCATIONS = ("bundle", "model", "path", "base", "models")


class _Location(click.types.StringParamType):
    """A path or a Hub id. It stays text, and the shell offers files and folders for it."""

    def shell_complete(
        self, ctx: click.Context, param: click.Parameter, incomplete: str
    ) -> list[CompletionItem]:
        return [CompletionItem(incomplete, type="file")]


def add_guidance(command: click.Command, prefix: str = "") -> None:
    purpose, *lines = _EXAMPLES[f"{prefix}{command.name}"]
    # Click leaves a paragraph that starts with \b unwrapped.
    command.epilog = "\n  ".join([f"Example. {purpose}:\n\n\b", *lines])
    for parameter in command.params:
        if parameter.name in _LOCATIONS and parameter.type is click.STRING:
            parameter.type = _Location()
