"""An Embedding whose weight stays compressed."""

from torch import nn

from unweight.torch.layers.compressed import CompressedLayer


class Embedding(CompressedLayer, nn.Embedding):
    """An `nn.Embedding` whose weight decodes only the rows that are looked up."""

    _plain_class = nn.Embedding
    _overrides = False
