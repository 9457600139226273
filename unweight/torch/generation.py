"""Generates text from a bundle, and times it."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from unweight.errors import UnweightError
from unweight.torch import require
from unweight.torch.pretrained import from_pretrained, quieten_transformers

require("transformers")

import transformers  # noqa: E402


@dataclass(frozen=True)
class Generation:
    text: str
    prompt_tokens: int
    new_tokens: int
    first_token_seconds: float
    tokens_per_second: float | None  # Of the tokens after the first, if there are any.
    weight_bytes: int


class _TimedStreamer(transformers.TextStreamer):
    def __init__(self, tokenizer: Any, write: Callable[[str], None]) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.write = write
        self.pieces: list[str] = []
        self.times: list[float] = []  # Of the prompt, and then of each new token.

    def put(self, value: Any) -> None:
        self.times.append(time.perf_counter())
        super().put(value)  # type: ignore[no-untyped-call]

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self.pieces.append(text)
        self.write(text)


def generate(
    folder: Path,
    prompt: str,
    max_new_tokens: int,
    write: Callable[[str], None],
    **options: Any,
) -> Generation:
    """Answer `prompt` if the model has a chat template, or else continue it.

    `options` go to `from_pretrained`.
    """
    quieten_transformers()
    model = from_pretrained(folder, **options)
    if not model.can_generate():
        raise UnweightError(f"{folder}: holds a {type(model).__name__}, which cannot generate text")
    tokenizer = _read_tokenizer(folder)
    if tokenizer.chat_template:
        messages = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=True, return_tensors="pt"
        )
    else:
        inputs = tokenizer(prompt, return_tensors="pt", return_token_type_ids=False)
    if inputs["input_ids"].numel() == 0:
        raise UnweightError(f"{folder}: its tokenizer finds no tokens in the prompt")

    streamer = _TimedStreamer(tokenizer, write)
    model.generate(
        **inputs.to(model.device), max_new_tokens=max_new_tokens, num_beams=1, streamer=streamer
    )
    start, first, *later = streamer.times
    return Generation(
        text="".join(streamer.pieces),
        prompt_tokens=inputs["input_ids"].numel(),
        new_tokens=1 + len(later),
        first_token_seconds=first - start,
        tokens_per_second=len(later) / (later[-1] - first) if later else None,
        weight_bytes=model.get_memory_footprint(),
    )


def _read_tokenizer(folder: Path) -> Any:
    try:
        return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError, TypeError) as error:
        cause = str(error).strip().splitlines()[0]
        raise UnweightError(f"{folder}: has no tokenizer that loads: {cause}") from error
