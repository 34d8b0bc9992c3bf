"""What following Python's decisions costs: `python -m benchmarks.decisions [LAYERS ...]`."""

import sys

import torch
from torch import nn

import torch2tfl
from benchmarks.measuring import cost, heading, in_fresh_process, row


class Stack(nn.Module):
    """With `decides`, each layer is followed by an `if`. Without, its body always runs."""

    def __init__(self, layers: int, decides: bool) -> None:
        super().__init__()
        self.layers, self.decides = nn.ModuleList(nn.Linear(8, 8) for _ in range(layers)), decides

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for layer in self.layers:
            x = x + layer(x)
            is_large = x.abs().max() > 4
            if not self.decides or is_large:
                x = x.clamp(-2, 2)
        return x


def by_layers(layers: int) -> tuple[float, float]:
    """Seconds for a plain export without decisions, and for a verified conversion with them."""
    example = (torch.randn(1, 8),)
    torch2tfl.convert(Stack(1, decides=True), example)
    export, _ = cost(lambda: torch.export.export(Stack(layers, decides=False), example))
    return export, cost(lambda: torch2tfl.convert(Stack(layers, decides=True), example))[0]


def main() -> None:
    heading("Layers", "Plain export, s", "Conversion, s", "Ratio")
    for layers in map(int, sys.argv[1:] or (24, 240)):
        export, conversion = in_fresh_process(by_layers, layers)
        row(str(layers), export, conversion, conversion / export)


if __name__ == "__main__":
    main()
