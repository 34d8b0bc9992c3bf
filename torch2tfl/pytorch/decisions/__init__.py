"""Following the decisions that Python makes on tensors' values, at which torch.export stops.

`forward` runs many times within one export. A `Run` replays what earlier ones recorded, which traces nothing, and then
traces on to the next decision. The `Explorer` sends a run each way from there, and joins the ways at the first
statement that both reach with variables that differ only in their tensors. A loop whose decisions nest without
end is rolled: one round is traced on fresh values. `branches` says how a program holds all that.
"""

from typing import TYPE_CHECKING

from torch2tfl.overheads import on_first_use

if TYPE_CHECKING:
    from torch2tfl.pytorch.decisions.branches import ANYWHERE, Branch, Loop, Undecidable, branch_of, sources_of, way_of
    from torch2tfl.pytorch.decisions.exploration import following_decisions
else:
    __getattr__ = on_first_use(
        __name__,
        branches=["ANYWHERE", "Branch", "Loop", "Undecidable", "branch_of", "sources_of", "way_of"],
        exploration=["following_decisions"],
    )
