"""How conversion grows with the graph: `python -m benchmarks.scaling [NODES ...]`."""

import sys

import torch
from torch import nn

import torch2tfl
from benchmarks.measuring import cost, heading, in_fresh_process, row

NODES_PER_BLOCK = 5


class Deep(nn.Module):
    """One long chain, with a shortcut round every block."""

    def __init__(self, nodes: int) -> None:
        super().__init__()
        self.blocks, self.conv = nodes // NODES_PER_BLOCK, nn.Conv2d(4, 4, 3, padding=1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for _ in range(self.blocks):
            x = (x + self.conv(x).relu_().transpose(2, 3)).tanh()
        return x


def warm_up() -> None:
    torch2tfl.convert(Deep(10), torch.randn(1, 4, 8, 8), verify=False)


def by_nodes(nodes: int) -> tuple[float, float]:
    """Seconds for export, and for the rest of the conversion."""
    warm_up()
    programs = []
    export, _ = cost(lambda: programs.append(torch.export.export(Deep(nodes), (torch.randn(1, 4, 8, 8),))))
    return export, cost(lambda: torch2tfl.convert(programs[0], verify=False))[0]


def main() -> None:
    heading("Nodes", "Export, s", "The rest, s", "The rest, ms per node")
    for nodes in map(int, sys.argv[1:] or (500, 5_000, 50_000)):
        export, rest = in_fresh_process(by_nodes, nodes)
        row(f"{nodes:,}", export, rest, 1000 * rest / nodes)


if __name__ == "__main__":
    main()
