"""Gives a model's decoders their fast paths."""

from torch import nn

from unweight.integrations.transformers.families import is_known_decoder


def attach_fast_paths(model: nn.Module) -> None:
    """Bring each decoder of a known family up to date. It follows `connect`."""
    if any(map(is_known_decoder, model.modules())):
        from unweight.integrations.transformers.decoder import native  # It is slow to import.

        native.attach(model)
