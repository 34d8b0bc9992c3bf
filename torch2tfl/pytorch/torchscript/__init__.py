"""TorchScript as ordinary Python, which export traces like any other: with its dynamic sizes, state and decisions.

`graphs` prepares a method's graph, `translation` writes it out as Python that calls `operators`, and `modules` makes an
`nn.Module` of that, whose eager results are still TorchScript's.
"""

from torch2tfl.pytorch.torchscript.archives import load_script, traced_inputs
from torch2tfl.pytorch.torchscript.modules import translated_functions, without_torchscript
