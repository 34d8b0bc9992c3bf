"""TorchScript as ordinary Python, which export traces like any other: with its dynamic sizes, state and decisions.

`graphs` prepares a method's graph, `translation` writes it out as Python that calls `operators`, and `modules` makes an
`nn.Module` of that, whose eager results are still TorchScript's.
"""

from typing import TYPE_CHECKING

from torch2tfl.overheads import on_first_use

if TYPE_CHECKING:
    from torch2tfl.pytorch.torchscript.archives import load_script, traced_inputs
    from torch2tfl.pytorch.torchscript.interception import translated_functions, without_torchscript
else:
    __getattr__ = on_first_use(
        __name__,
        archives=["load_script", "traced_inputs"],
        interception=["translated_functions", "without_torchscript"],
    )
