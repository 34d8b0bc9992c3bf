"""Files of one operator, as any converter might write them: those that torch2tfl never uses too."""

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from support.made_files import model_bytes

# "q" marks integers that have a scale.
DTYPES = ("float32", "float16", "int32", "int64", "bool", "qint8", "quint8", "qint16", "int8", "uint8", "int16")


def single(name, inputs, outputs, options=None, version=None):
    """The file and its example inputs. A tensor is a constant array, or the arguments of `_tensor`."""
    model = schema.ModelT()
    graph, operator, code = schema.SubGraphT(), schema.OperatorT(), schema.OperatorCodeT()
    model.version, model.buffers, model.subgraphs, model.operatorCodes = 3, [schema.BufferT()], [graph], [code]
    code.builtinCode, code.version = getattr(schema.BuiltinOperator, name), version or 1 + (name == "BROADCAST_TO")
    code.deprecatedBuiltinCode = min(code.builtinCode, 127)
    graph.tensors, graph.operators = [_tensor(model, *_described(x)) for x in (*inputs, *outputs)], [operator]
    operator.inputs = list(range(len(inputs)))
    operator.outputs = graph.outputs = list(range(len(inputs), len(graph.tensors)))
    graph.inputs = [i for i in operator.inputs if not graph.tensors[i].buffer]
    if options:
        operator.builtinOptionsType = getattr(schema.BuiltinOptions, options)
        operator.builtinOptions = getattr(schema, f"{options}T")()
        vars(operator.builtinOptions).update(FIELDS.get(options, {}))
    generator = np.random.default_rng(0)
    drawn = [(generator.integers(1, 9, inputs[i][0]), inputs[i][1].lstrip("q")) for i in graph.inputs]
    return model_bytes(model), [np.asarray(x > 4 if dtype == "bool" else x, dtype) for x, dtype in drawn]


def _described(tensor):
    if isinstance(tensor, np.ndarray):
        return tensor.shape, tensor.dtype.name, None, tensor
    return tensor


def _tensor(model, shape, dtype, encoding=None, data=None, axis=0):
    tensor = schema.TensorT()
    tensor.shape, tensor.type = list(shape), getattr(schema.TensorType, dtype.lstrip("q").upper())
    if dtype.startswith("q"):
        scale, zero = encoding or (0.125, 0)
        tensor.quantization = schema.QuantizationParametersT()
        tensor.quantization.scale = list(np.atleast_1d(scale))
        tensor.quantization.zeroPoint = [zero] * np.size(scale)
        tensor.quantization.quantizedDimension = axis
    if data is not None:
        tensor.buffer = len(model.buffers)
        model.buffers.append(schema.BufferT())
        model.buffers[-1].data = np.frombuffer(data.tobytes(), np.uint8)
    return tensor


def ints(*numbers):
    return np.array(numbers, np.int32)


def cases(dtype, rank):
    """The arguments of `single` for each operator, on data of this dtype. Binary operators broadcast."""
    shape = (2,) * (rank - 1) + (4,)
    x, row, last = (shape, dtype), ((4,), dtype), np.array(rank - 1, np.int32)
    truth, less, halved = (shape, "bool"), (shape[:-1], dtype), ((*shape[:-1], 2), dtype)
    pads, padded = ints(*[[0, 0]] * (rank - 1), [1, 1]), ((*shape[:-1], 6), dtype)
    zeros, ones, doubled = ints(*[0] * rank), ints(*[1] * rank), ((2, *shape), dtype)
    crossed = [(tuple(n if axis % 2 == side else 1 for axis, n in enumerate(shape)), dtype) for side in (0, 1)]

    def fixed(scale, zero):
        return shape, dtype, {"qint8": (scale, zero), "quint8": (scale, zero + 128)}.get(dtype, (2**-15, 0))

    unary = "ABS NEG SIGN SQUARE SQRT RSQRT EXP LOG SIN COS FLOOR CEIL ROUND RELU RELU6 RELU_N1_TO_1 RELU_0_TO_1 ELU"
    for name in (*unary.split(), "LEAKY_RELU", "HARD_SWISH", "GELU", "LOGICAL_NOT", "ZEROS_LIKE"):
        yield name, [x], [x]
    binary = "ADD SUB MUL DIV FLOOR_DIV FLOOR_MOD POW MAXIMUM MINIMUM SQUARED_DIFFERENCE PRELU LOGICAL_AND LOGICAL_OR"
    for name in (*binary.split(), "BITWISE_XOR", "RIGHT_SHIFT"):
        for inputs in [[x, row], [x, x]] + [crossed] * (name != "PRELU"):
            yield name, inputs, [x], {"ADD": "AddOptions", "SUB": "SubOptions"}.get(name)
    for name in ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"):
        yield name, [x, row], [truth]
    for name in ("SUM", "MEAN", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD", "REDUCE_ANY", "REDUCE_ALL"):
        yield name, [x, ints(rank - 1)], [less]
    for name in ("ATAN2", "ADD_N"):
        yield name, [x, x], [x]
    for name in ("MAX", "MIN", "PROD", "SUM"):
        yield f"UNSORTED_SEGMENT_{name}", [x, ints(*range(shape[0])), np.array(shape[0], np.int32)], [x]
    yield "SEGMENT_SUM", [x, ints(*range(shape[0]))], [x]
    yield "LOGISTIC", [x], [fixed(1 / 256, -128)]
    yield "TANH", [x], [fixed(1 / 128, 0)]
    yield "SOFTMAX", [x], [fixed(1 / 256, -128)], "SoftmaxOptions"
    yield "LOG_SOFTMAX", [x], [fixed(1 / 16, 127)]
    yield "L2_NORMALIZATION", [x], [fixed(1 / 128, 0)], "L2NormOptions"
    yield "ARG_MAX", [x, last], [(shape[:-1], "int32")], "ArgMaxOptions"
    yield "ARG_MIN", [x, last], [(shape[:-1], "int32")], "ArgMinOptions"
    yield "CUMSUM", [x, last], [x], "CumsumOptions"
    yield "TOPK_V2", [x, np.array(2, np.int32)], [halved, (halved[0], "int32")]
    yield "CAST", [x], [(shape, "float32")]
    yield "SELECT", [truth, x, x], [x]
    yield "SELECT_V2", [truth, x, row], [x]
    yield "WHERE", [x], [((1, rank), "int64")]
    yield "TRANSPOSE", [x, ints(*range(rank)[::-1])], [(shape[::-1], dtype)]
    yield "SLICE", [x, zeros, ints(*halved[0])], [halved]
    yield "STRIDED_SLICE", [x, zeros, ints(*halved[0]), ones], [halved], "StridedSliceOptions"
    yield "CONCATENATION", [x, x], [((2 * shape[0], *shape[1:]), dtype)], "ConcatenationOptions"
    yield "PAD", [x, pads], [padded]
    yield "PADV2", [x, pads, ((), dtype)], [padded]
    yield "MIRROR_PAD", [x, pads], [padded], "MirrorPadOptions"
    yield "BROADCAST_TO", [row, ints(*shape)], [x]
    yield "FILL", [ints(*shape), ((), dtype)], [x]
    yield "TILE", [x, ones], [x]
    yield "REVERSE_V2", [x, ints(0)], [x]
    yield "GATHER", [x, ints(*range(shape[0])[::-1])], [x], "GatherOptions"
    yield "GATHER_ND", [x, ints(*range(shape[0])[::-1])[:, None]], [x]
    yield "SCATTER_ND", [ints(*range(shape[0])[::-1])[:, None], x, ints(*shape)], [x]
    yield "DYNAMIC_UPDATE_SLICE", [x, halved, zeros], [x]
    yield "PACK", [x, x], [doubled], "PackOptions"
    yield "UNPACK", [doubled], [x, x], "UnpackOptions"
    yield "SPLIT", [last, x], [halved, halved], "SplitOptions"
    yield "SPLIT_V", [x, ints(2, 2), last], [halved, halved], "SplitVOptions"
    if rank > 1:
        yield "EMBEDDING_LOOKUP", [ints(1, 0), x], [x]
        yield "BATCH_MATMUL", [x, ((4, 4), dtype)], [x], "BatchMatMulOptions"
    if rank == 4:
        yield "RESIZE_BILINEAR", [x, ints(4, 4)], [((2, 4, 4, 4), dtype)], "ResizeBilinearOptions"
        yield "RESIZE_NEAREST_NEIGHBOR", [x, ints(4, 4)], [((2, 4, 4, 4), dtype)], "ResizeNearestNeighborOptions"
        yield "DEPTH_TO_SPACE", [x], [((2, 4, 4, 1), dtype)], "DepthToSpaceOptions"
        yield "SPACE_TO_DEPTH", [x], [((2, 1, 1, 16), dtype)], "SpaceToDepthOptions"
        yield "MAX_POOL_2D", [x], [x], "Pool2DOptions"
        yield "AVERAGE_POOL_2D", [x], [x], "Pool2DOptions"


def layers(dtype, by_channel, undefined=False):
    """Operators with 8-bit weights, on data of this dtype. With `undefined`, also one that reads stray memory."""
    generator = np.random.default_rng(0)
    scales = generator.uniform(0.005, 0.02, 4) if by_channel else np.array([0.01])
    sums = {"qint8": "int32", "qint16": "int64"}.get(dtype)
    bias = ((4,), f"q{sums}", (scales / 8, 0), np.full(4, 50, sums)) if sums else np.ones(4, np.float32)
    image = (1, 3, 3, 4), dtype

    def weights(*shape, axis=0):
        return shape, "qint8", (scales, 0), generator.integers(-100, 100, shape, np.int8), axis * by_channel

    for rows in ((3,), (2, 3)):
        inputs = [((*rows, 8), dtype), weights(4, 8), bias]
        yield "FULLY_CONNECTED", inputs, [((*rows, 4), dtype)], "FullyConnectedOptions"
    yield "CONV_2D", [image, weights(4, 2, 2, 4), bias], [image], "Conv2DOptions"
    if sums or by_channel or undefined:
        yield "DEPTHWISE_CONV_2D", [image, weights(1, 2, 2, 4, axis=3), bias], [image], "DepthwiseConv2DOptions"
    yield "TRANSPOSE_CONV", [ints(*image[0]), weights(4, 2, 2, 4), image, bias], [image], "TransposeConvOptions"
    yield "BATCH_MATMUL", [((3, 8), dtype), weights(8, 4, axis=1)], [((3, 4), dtype)], "BatchMatMulOptions"
    if not sums:
        yield "EMBEDDING_LOOKUP", [ints(3, 0, 1), weights(4, 8)], [((3, 8), dtype)]


FIELDS = {
    "SoftmaxOptions": {"beta": 1.0},
    "AddOptions": {"potScaleInt16": False},
    "SubOptions": {"potScaleInt16": False},
    "ArgMaxOptions": {"outputType": schema.TensorType.INT32},
    "ArgMinOptions": {"outputType": schema.TensorType.INT32},
    "PackOptions": {"valuesCount": 2},
    "UnpackOptions": {"num": 2},
    "SplitOptions": {"numSplits": 2},
    "SplitVOptions": {"numSplits": 2},
    "DepthToSpaceOptions": {"blockSize": 2},
    "SpaceToDepthOptions": {"blockSize": 2},
    "FullyConnectedOptions": {"keepNumDims": True},
    "Conv2DOptions": {"strideW": 1, "strideH": 1},
    "TransposeConvOptions": {"strideW": 1, "strideH": 1},
    "DepthwiseConv2DOptions": {"strideW": 1, "strideH": 1, "depthMultiplier": 1},
    "Pool2DOptions": {"strideW": 1, "strideH": 1, "filterWidth": 2, "filterHeight": 2},
}
