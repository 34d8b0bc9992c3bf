"""The intermediate representation: graphs of TFL operators, how they are built, and how they run in PyTorch.

It loads without torch. `ir.sizes` reasons about symbolic sizes, and `ir.dtypes` names the element types.
"""

from torch2tfl.ir.builder import Builder, Replacement, Rewrite, current_builder, transform, with_inputs, with_outputs
from torch2tfl.ir.declaration import ACTIVATIONS, NAMESPACE, OPS, IntegerKernel, Layout, Op, Role, Scale, constant, op
from torch2tfl.ir.folding import elementwise, fold, mapped
from torch2tfl.ir.graph import Graph, Node, Origin, Pass
from torch2tfl.ir.interpreter import Interpreter, InvalidInput
from torch2tfl.ir.values import LARGEST_GROWTH, SLAB, SMALL, Box, Constant, Encoding, SlabReader, Type, Value, blows_up
