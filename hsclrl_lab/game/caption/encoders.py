"""The caption agent's V, L and caption encoder. They compute what the general ones do, faster."""

from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import hsclrl
from hsclrl_lab.game.engine.drawing import TILE


class FrameEncoder(hsclrl.VisualEncoder):
    """V with a tile's row of pixels as 21 channels. A convolution on 3 channels is much slower."""

    def __init__(self, channels: int, width: int, max_pixel: int = 255) -> None:
        super().__init__(64, TILE, channels, width)
        self.max_pixel = max_pixel

    def forward(self, images: Tensor) -> Tensor:
        patch_layer: Any = self.layers[0]
        dtype = torch.bfloat16 if torch.is_autocast_enabled(images.device.type) else torch.float32
        rows = images[:, : 9 * TILE, : 9 * TILE].to(dtype, memory_format=torch.contiguous_format)
        rows = rows.view(len(images), 9 * TILE, 9, 3 * TILE).movedim(-1, 1)  # [B, 21, 63, 9]
        weight = patch_layer.weight.movedim(-1, 1).flatten(1, 2)[..., None]  # [channels, 21, 7, 1]
        x = nn.functional.conv2d(rows, weight / self.max_pixel, patch_layer.bias, stride=(TILE, 1))
        for layer in islice(self.layers, 1, None):
            x = layer(x)
        return x


class TextEncoder(hsclrl.LanguageModel):
    """L with its convolution as one matrix product, which is twice as fast on short texts."""

    def forward(self, tokens: Tensor) -> Tensor:
        padded = nn.functional.pad(self.embedding(tokens), (0, 0, 1, 1))  # [S, length + 2, 32]
        trigrams = torch.cat([padded[:, :-2], padded[:, 1:-1], padded[:, 2:]], -1)
        weight = self.convolution.weight.mT.flatten(1)
        features = nn.functional.linear(trigrams, weight, self.convolution.bias).relu()
        return self.output((features * (tokens > 0)[..., None]).amax(1))


class CaptionEncoder(nn.Module):
    """The sum of the embeddings [S, W] of the statements that hold [B, S] -> [B, W].

    With `statement_embeddings`, each statement adds a learned embedding to L's.
    """

    def __init__(self, statement_count: int, width: int, statement_embeddings: bool) -> None:
        super().__init__()
        self.embeddings = None
        if statement_embeddings:
            self.embeddings = nn.Parameter(torch.zeros(statement_count, width))

    def forward(self, caption: Tensor, statements: Tensor) -> Tensor:
        if self.embeddings is not None:
            statements = statements + self.embeddings
        if not caption.is_cpu:  # where `nonzero` would synchronize
            return caption.float() @ statements
        # A sparse sum: only a tenth of the statements hold. NumPy finds them faster than PyTorch.
        flat_indices = np.flatnonzero(caption.numpy())
        rows, columns = map(torch.from_numpy, divmod(flat_indices, len(statements)))
        offsets = torch.searchsorted(rows, torch.arange(len(caption)))
        return nn.functional.embedding_bag(columns, statements, offsets, mode="sum")
