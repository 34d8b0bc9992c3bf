"""Working with PyTorch itself, and most uses of its private API: look here first when a new release breaks something.

`export` calls torch.export, `pytrees` flattens nested values, and `module_state` leaves a caller's module as it was.
"""

from torch2tfl.pytorch.half_weights import HALVES, HalfWeights, KeepingHalfWeights
from torch2tfl.pytorch.locations import locate, origin_of
from torch2tfl.pytorch.module_state import Snapshot, in_eval_mode, replace_tensors
from torch2tfl.pytorch.settings import model_settings, plain_settings
