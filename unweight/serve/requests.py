"""What a chat request may say. Fields that are not named here are ignored."""

from typing import Annotated, Any, Literal

import torch
from pydantic import BaseModel, Field

Stop = Annotated[str, Field(min_length=1, max_length=1000)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Count = Annotated[int, Field(ge=1)]


class TextPart(BaseModel):
    """The only kind of part, so the server never fetches an address for a client."""

    type: Literal["text"]
    text: str


class Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[TextPart]

    def for_template(self) -> dict[str, str]:
        text = (
            self.content if isinstance(self.content, str) else "".join(p.text for p in self.content)
        )
        return {"role": "system" if self.role == "developer" else self.role, "content": text}


class StreamOptions(BaseModel):
    include_usage: bool = False


class PlainText(BaseModel):
    type: Literal["text"]


class ChatRequest(BaseModel):
    messages: Annotated[list[Message], Field(min_length=1)]
    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    seed: Annotated[int, Field(ge=-(1 << 63), lt=1 << 64)] | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=16)] | None = None
    # To ignore these would be to answer another question than the one that was asked.
    n: Literal[1] | None = None
    logprobs: Literal[False] | None = None
    tools: Annotated[list[Any], Field(max_length=0)] | None = None
    logit_bias: Annotated[dict[str, Any], Field(max_length=0)] | None = None
    response_format: PlainText | None = None

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []

    def sampling(self, prompt_tokens: int) -> dict[str, Any]:
        """For transformers. What the request leaves out follows the model's own settings."""
        settings: dict[str, Any] = {}
        # Any colder, and dividing by it could overflow.
        if (self.temperature is not None and self.temperature < 1e-4) or self.top_p == 0:
            settings["do_sample"] = False
        elif given := self.model_dump(include={"temperature", "top_p"}, exclude_none=True):
            settings |= given | {"do_sample": True}

        def penalise(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            counts = torch.bincount(ids[0, prompt_tokens:], minlength=scores.shape[-1])
            return (
                scores
                - (self.frequency_penalty or 0) * counts
                - (self.presence_penalty or 0) * (counts > 0)
            )

        if self.frequency_penalty or self.presence_penalty:
            settings["logits_processor"] = [penalise]
        return settings
