"""Generates an answer with a model and its tokenizer, and times it."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from transformers.modeling_layers import GradientCheckpointingLayer

from unweight.integrations.transformers.text import conversation, prompts
from unweight.integrations.transformers.text.chat_template import ChatTemplate
from unweight.integrations.transformers.text.reasoning import Answer, ResponseFormat
from unweight.integrations.transformers.text.sampling import Sampling
from unweight.integrations.transformers.text.sequence import can_continue
from unweight.integrations.transformers.text.text_stream import TextStream
from unweight.integrations.transformers.text.token_loop import (
    explain_unsupported,
    run_token_loop,
    stock_generate,
)

logger = logging.getLogger(__name__)

# For an answer with no limit of its own, from a model that states no context.
DEFAULT_NEW_TOKENS = 4096


@dataclass(frozen=True)
class Generation:
    """A finished answer, with its counts and timings."""

    text: str
    reasoning: str
    prompt_tokens: int
    cached_tokens: int  # Those of the prompt that an earlier call had left in the cache.
    new_tokens: int
    is_complete: bool  # It ended by itself or at a stop text, and not at a limit or by cancelling.
    first_token_seconds: float | None  # None if it was cancelled before that.
    tokens_per_second: float | None  # Of the tokens after the first, if there are any.
    weight_bytes: int


class _Cancelled(Exception):
    """Ends a forward pass whose answer is no longer wanted."""


class TextModel:
    """Answers prompts with a model and its tokenizer, for one thread at a time.

    With `keeps_cache`, a prompt reuses what it shares with the previous prompt and answer. With
    `exact` it is always computed whole, since chunks would round differently.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        template: ChatTemplate | None = None,
        *,
        exact: bool = False,
        keeps_cache: bool = False,
    ) -> None:
        self.model, self.tokenizer, self.template = model, tokenizer, template
        self._format = ResponseFormat(tokenizer, template.source) if template else None
        self.context_tokens = prompts.context_tokens(model.config)
        self._weight_bytes = model.get_memory_footprint()
        self._in_chunks = not exact and can_continue(model)
        self._settings: dict[str, Any] = {"num_beams": 1, "num_return_sequences": 1}
        self._settings |= {"max_length": None, "stop_strings": None}
        reason = explain_unsupported(model)
        if exact and model.generation_config.use_cache is False:
            reason = "its generation config turns the cache off"
        elif self._in_chunks:
            self._settings["use_cache"] = True  # Training often leaves it off.
        self._conversation = None
        if reason:
            logger.warning(f"using transformers' slower loop, which keeps no cache, as {reason}")
        else:
            self._conversation = conversation.Conversation(
                model, in_chunks=self._in_chunks, keeps_cache=keeps_cache and not exact
            )

    def encode_chat(
        self, messages: prompts.Messages, variables: dict[str, Any] | None = None
    ) -> list[int]:
        """The tokens of a conversation, by the chat template, which also gets `variables`."""
        assert self.template
        return self.template.encode(messages, self.context_tokens, variables)

    def encode_prompt(self, prompt: str, system: str | None = None) -> list[int]:
        """The tokens of a question, or with no chat template of a text to continue."""
        if self.template:
            question = {"role": "user", "content": prompt}
            return self.encode_chat([*prompts.system_messages(system), question])
        return prompts.encode(self.tokenizer, prompt, self.context_tokens)

    def check(self) -> None:
        """Generate one token and forget it, so that a model that cannot do so fails now."""
        self.generate(prompts.encode(self.tokenizer, "Hi", None), 1, lambda _: None)
        if self._conversation:
            self._conversation.clear()

    def fills_context(self, done: Generation) -> bool:
        """Whether an answer was cut short by the model's context."""
        return not done.is_complete and done.new_tokens == self._free_tokens(done.prompt_tokens)

    def _free_tokens(self, prompt_tokens: int) -> int | None:
        if not self.context_tokens or self.model.config.is_encoder_decoder:
            return self.context_tokens
        return self.context_tokens - prompt_tokens

    def generate(
        self,
        prompt: list[int],
        max_new_tokens: int | None,
        write: Callable[[str], None],
        sampling: Sampling | None = None,
        stops: Sequence[str] = (),
        is_cancelled: Callable[[], bool] = lambda: False,
    ) -> Generation:
        """Stream an answer to `write`, which gets any reasoning as pieces of type `Reasoning`.

        It ends at an end token, at one of `stops`, or at the limit or the model's context.
        """
        limits = filter(None, (max_new_tokens, self._free_tokens(len(prompt))))
        limit, sampling = min(limits, default=DEFAULT_NEW_TOKENS), sampling or Sampling()
        config = self.model.generation_config
        # An encoder takes the prompt, and leaves only a start token before the answer.
        lead = 1 if self.model.config.is_encoder_decoder else len(prompt)
        settings = self._settings | sampling.settings(config, lead)
        ends = _end_tokens(self.model, self.tokenizer)
        settings |= {"max_new_tokens": limit, "eos_token_id": ends or None}
        answer = Answer(write, self._format and self._format.parser_after(prompt))
        stream = TextStream(self.tokenizer, answer.add, [*stops, *_listed(config.stop_strings)])
        times, has_ended = [time.perf_counter()], False

        def take(token: int) -> bool:
            nonlocal has_ended
            times.append(time.perf_counter())
            if not (has_ended := token in ends):
                stream.add(token)
            return not (has_ended or stream.has_stopped or len(times) > limit or is_cancelled())

        is_seeded = sampling.seed is not None
        torch.manual_seed(sampling.seed) if is_seeded else torch.seed()
        with torch.inference_mode(), contextlib.suppress(_Cancelled):
            if kept := self._conversation:
                with self._guarding(kept, is_cancelled):
                    run_token_loop(
                        self.model, kept, prompt, settings, is_seeded, take, is_cancelled
                    )
            else:
                self._run_stock_loop(prompt, settings, take, is_cancelled)
        stream.finish()
        answer.finish()
        count = len(times) - 1
        return Generation(
            text=answer.text,
            reasoning=answer.reasoning,
            prompt_tokens=len(prompt),
            cached_tokens=self._conversation.reused_tokens if self._conversation else 0,
            new_tokens=count,
            is_complete=has_ended or stream.has_stopped,
            first_token_seconds=times[1] - times[0] if count else None,
            tokens_per_second=(count - 1) / (times[-1] - times[1]) if count > 1 else None,
            weight_bytes=self._weight_bytes,
        )

    @contextlib.contextmanager
    def _guarding(
        self, kept: conversation.Conversation, is_cancelled: Callable[[], bool]
    ) -> Iterator[None]:
        """Let an unchunked prefill be cancelled between layers, and clear the cache on an error."""
        try:
            with _cancelling([] if self._in_chunks else _layers(self.model), is_cancelled):
                yield
        except BaseException:  # Some layers may have seen a token that others have not.
            kept.clear()
            raise

    def _run_stock_loop(
        self,
        prompt: list[int],
        settings: dict[str, Any],
        take: Callable[[int], bool],
        is_cancelled: Callable[[], bool],
    ) -> None:
        ids = torch.tensor([prompt], device=self.model.device)

        def has_ended(ids: torch.Tensor, scores: Any, **_: Any) -> torch.Tensor:
            return torch.tensor([not take(int(ids[0, -1]))], device=ids.device)

        in_chunks = self._in_chunks and len(prompt) <= conversation.short_rope_tokens(self.model)
        if in_chunks and len(prompt) > conversation.PREFILL_TOKENS:
            settings = settings | {"prefill_chunk_size": conversation.PREFILL_TOKENS}
        # A draft yields several tokens at once, and a stopping criterion sees only the last.
        for name in ("prompt_lookup_num_tokens", "assistant_early_exit", "use_mtp"):
            if getattr(self.model.generation_config, name, None):
                settings = settings | {name: None}
        with _cancelling([self.model] if in_chunks else _layers(self.model), is_cancelled):
            stock_generate(
                self.model, ids, stopping_criteria=[has_ended], tokenizer=self.tokenizer, **settings
            )


def _listed(setting: Any) -> list[Any]:
    """A setting that may be one value, several or None, as a list."""
    if isinstance(setting, list | tuple):
        return list(setting)
    return [] if setting in (None, "") else [setting]


def _end_tokens(model: Any, tokenizer: Any) -> list[int]:
    """Each token that the tokenizer or any config names as an end. They often disagree."""
    named = [model.generation_config.eos_token_id]
    named += [getattr(tokenizer, name, None) for name in ("eos_token_id", "eot_token_id")]
    for config in (model.config, model.config.get_text_config()):
        ends = _listed(getattr(config, "eos_token_id", None))
        # A config that names none has its class's, which in another vocabulary may be a word.
        if ends == _listed(getattr(type(config), "eos_token_id", None)):
            ends = [end for end in ends if not tokenizer.decode([end], skip_special_tokens=True)]
        named.append(ends)
    return list(dict.fromkeys(token for each in named for token in _listed(each) if token >= 0))


def _layers(model: torch.nn.Module) -> list[torch.nn.Module]:
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


@contextlib.contextmanager
def _cancelling(modules: list[torch.nn.Module], is_cancelled: Callable[[], bool]) -> Iterator[None]:
    """Raise before any of `modules` runs, once the answer is no longer wanted."""

    def check(*_: Any) -> None:
        if is_cancelled():
            raise _Cancelled

    with contextlib.ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_pre_hook(check))
        yield
