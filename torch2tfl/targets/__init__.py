"""Meeting and checking each runtime's limits, a package for each. Only `choose` loads torch.

A target's rewrites (`target.py` in its package) work on the TFL graph. Its limits (`limits.py`) are held against the
written file, so that they apply to any converter's.
"""

from torch2tfl.targets.limits import Consequence, Runtime, by_tensor_name
from torch2tfl.targets.target import Target, choose
