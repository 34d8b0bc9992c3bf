"""Every operator under one name, as in `tfl.add`."""
# ruff: noqa: F403

from torch2tfl.ops.control import *
from torch2tfl.ops.detection import *
from torch2tfl.ops.dynamic import *
from torch2tfl.ops.elementwise import *
from torch2tfl.ops.indexing import *
from torch2tfl.ops.layers import *
from torch2tfl.ops.movement import *
from torch2tfl.ops.quantized import *
from torch2tfl.ops.random import *
from torch2tfl.ops.reductions import *
