"""How long a kind of processor takes over its kernels. Only ratios matter, to choose between ways to quantize."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from torch2tfl.ir import Op
from torch2tfl.ops import tfl

Arithmetic = tuple[str, str]  # the dtypes of a layer's weights and of its activations
FLOATS, HALVES, INTEGERS, WIDE = ("float32", "float32"), ("float16", "float32"), ("int8", "int8"), ("int8", "int16")
DYNAMIC, BLOCKWISE = ("int8", "float32"), ("int4", "float32")
_WIDENING = {FLOATS: 21, HALVES: 21, INTEGERS: 19.3, DYNAMIC: 17.7, BLOCKWISE: 35}  # measured with AVX2


@dataclass(frozen=True)
class Speeds:
    """In picoseconds. The defaults are XNNPACK's.

    `products` has the time of a multiply-accumulate, for each arithmetic that is worth trying on the processor.
    """

    described: str
    products: Mapping[Arithmetic, float]
    depthwise: tuple[float, float] = (57, 50)  # for a multiply-accumulate in floats, and in integers
    element: tuple[float, float] = (200, 120)  # the same, for an element that any other operator goes over
    conversion: float = 180  # for an element, between floats and integers
    dynamic_input: float = 450  # for an element that a dynamic kernel rounds
    weight_byte: float = 24  # no layer is faster than reading its weights
    channels_at_once: int = 8  # integer kernels pad each tap to a multiple of these
    dynamic_convolutions: bool = True  # whether those are as fast as dense layers
    varies: bool = True  # whether the runtime is also used on CPUs without 8-bit dot products
    # For an element, where XNNPACK leaves the integer kernel to a builtin one.
    slow: Mapping[Op, float] = field(
        default_factory=lambda: {
            **dict.fromkeys((tfl.relu, tfl.relu6, tfl.relu_n1_to_1), 9000),
            tfl.hard_swish: 4000,
            tfl.softmax: 2400,
            tfl.average_pool_2d: 1000,
        }
    )

    def without_dot_products(self) -> "Speeds":
        """The same runtime on a CPU that must widen 8-bit numbers to multiply them, such as x86 before VNNI."""
        products = {kind: _WIDENING[kind] for kind in self.products}
        return replace(self, described="a CPU without 8-bit dot products", products=products, depthwise=(57, 70))

    def with_fp16_arithmetic(self) -> "Speeds":
        """Twice the lanes."""
        products = {kind: time / 2 if kind in (FLOATS, HALVES) else time for kind, time in self.products.items()}
        depthwise, element = ((floats / 2, integers) for floats, integers in (self.depthwise, self.element))
        return replace(self, products=products, depthwise=depthwise, element=element)


# One instruction gives four 8-bit products, in phones and with VNNI. These times follow from the instructions' widths.
CPU = Speeds("a CPU with 8-bit dot products", {FLOATS: 15, HALVES: 15, INTEGERS: 4.5, DYNAMIC: 4.5, BLOCKWISE: 7})
