"""A text classifier for any batch, and any length up to 128 tokens.

torch2tfl convert models/transformer.py transformer.tflite
"""

import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

VOCABULARY, MAX_LENGTH, WIDTH, HEADS = 1000, 128, 64, 4


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.out = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, attn_mask=mask[:, None, None, :])
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class TextClassifier(nn.Module):
    def __init__(self, classes: int = 2, depth: int = 2) -> None:
        super().__init__()
        self.words = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Embedding(MAX_LENGTH, WIDTH)
        self.layers = nn.ModuleList(Layer() for _ in range(depth))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, classes))

    def forward(self, tokens: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        x = self.words(tokens) + self.positions(torch.arange(tokens.shape[1]))
        for layer in self.layers:
            x = layer(x, mask)
        return self.head(x[:, 0])


def get_model() -> tuple[nn.Module, tuple]:
    return TextClassifier(), (torch.randint(VOCABULARY, (1, 16)), torch.ones(1, 16, dtype=torch.bool))


# As torch.export takes it. Without this, the file has the example's sizes.
sizes = {0: Dim("batch", min=1), 1: Dim("length", min=1, max=MAX_LENGTH)}
dynamic_shapes = {"tokens": sizes, "mask": sizes}
