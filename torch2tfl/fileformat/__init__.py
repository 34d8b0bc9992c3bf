"""The `.tflite` format: reading any file, our metadata record, and saving. It loads without torch.

`reader` gives a file as plain data, and `metadata` the record of how Python calls it.
"""

from torch2tfl.fileformat.c_array import C_SUFFIXES, write_c_array
from torch2tfl.fileformat.flatbuffer import Damaged
from torch2tfl.fileformat.saving import replacing
