import struct
import tracemalloc

import numpy as np
import pytest

from support.made_files import RELU, calling, graph, op, packed, schema, table, tensor, written
from torch2tfl import ConversionError
from torch2tfl.fileformat.reader import read_file
from torch2tfl.inspection.memory import peaks
from torch2tfl.runtime import ModelFile


def only_tensor(tmp_path, data, *args, **fields):
    path = written(tmp_path, graph([tensor(*args, buffer=1, **fields)], [], [], [0]), buffers=[data])
    return read_file(path).subgraphs[0].tensors[0]


@pytest.mark.parametrize(
    ("dtype", "data", "values", "nbytes"),
    [
        ("FLOAT32", struct.pack("<3f", 1, -2, 3), [1, -2, 3], 12),
        ("INT4", bytes([0xF1, 0x08]), [1, -1, -8], 2),
        (19, bytes([0b00101101]), [1, -1, -2], 1),
        (20, bytes([0xF1, 0x08]), [1, 15, 8], 2),
        ("BFLOAT16", bytes([0x80, 0x3F, 0x00, 0xC0, 0x00, 0x3F]), [1, -2, 0.5], 6),
        ("BOOL", bytes([1, 0, 1, 9]), [True, False, True], 3),
    ],
)
def test_constants(tmp_path, dtype, data, values, nbytes):
    x = only_tensor(tmp_path, data, [3], dtype)
    assert (x.array().tolist(), x.nbytes) == (values, nbytes)


def test_data_need_not_fill_the_shape_of_sparse_string_and_unknown_tensors(tmp_path):
    sparse = only_tensor(tmp_path, struct.pack("<f", 7), [100, 100], sparsity=schema.SparsityParametersT())
    assert sparse.sparse
    assert sparse.array().tolist() == [7]
    assert only_tensor(tmp_path, b"abc", [100], "STRING").dtype == "string"
    assert only_tensor(tmp_path, b"abc", [100], 99).dtype == "type_99"


def test_names_that_are_not_utf8(tmp_path):
    assert only_tensor(tmp_path, bytes(4), [1], name=b"a\xffb").name == "a\\xffb"


def test_operator_codes(tmp_path):
    codes = [
        table("OperatorCode", deprecatedBuiltinCode=25),
        table("OperatorCode", deprecatedBuiltinCode=127, builtinCode=150, version=2),
        table("OperatorCode", builtinCode=32, customCode="Mine"),
        table("OperatorCode", deprecatedBuiltinCode=127, builtinCode=999),
    ]
    operators = [table("Operator", opcodeIndex=i, inputs=[0, -1], outputs=[0]) for i in range(4)]
    operators[3].builtinOptionsType = 250
    found = list(read_file(written(tmp_path, graph([tensor([1])], operators, [], []), codes=codes)).operators())
    assert [(x.label, x.version) for x in found] == [
        ("SOFTMAX", 1),
        ("GELU", 2),
        ("CUSTOM:Mine", 1),
        ("OPERATOR_999", 1),
    ]
    assert found[0].inputs[1] is None
    assert found[0].options["Beta"] == 0


def test_options_of_the_second_union(tmp_path):
    operators = [
        op("STABLEHLO_COMPOSITE", [0], [1], "StableHLOComposite", name="odml.x", decompositionSubgraphIndex=1),
        op("STABLEHLO_TRANSPOSE", [0], [1], "StablehloTranspose", permutation=[1, 0]),
        op("STABLEHLO_CASE", [0], [1], "StablehloCase", branchSubgraphIndices=[1, 1]),
    ]
    file = read_file(written(tmp_path, graph([tensor([1])] * 2, operators, [0], [1]), RELU))
    composite, transpose, case = file.subgraphs[0].operators
    assert (composite.options["Name"], composite.calls) == (b"odml.x", (1,))
    assert transpose.options == {"Permutation": [1, 0]}
    assert (case.name, case.calls) == ("STABLEHLO_CASE", (1, 1))
    assert file.callees_first() == [1, 0]


def test_buffers_beyond_4_gb_are_found_but_not_read(tmp_path):
    start, count = 5 << 30, 1 << 28
    buffers = [table("Buffer", offset=start, size=4 * count)] * 2
    path = written(tmp_path, graph([tensor([count], buffer=i) for i in (1, 2)], [], [], [0, 1]), buffers=buffers)
    with path.open("r+b") as stream:  # a hole, which takes no disk
        stream.seek(start + 4 * count - 4)
        stream.write(struct.pack("<f", 3))
    tracemalloc.start()
    first, second = read_file(path).subgraphs[0].tensors
    most = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    path.unlink()
    assert most < 1e6
    assert first.array()[-1] == 3
    assert first.buffer == second.buffer


def test_peak_bytes(tmp_path):
    # 0 is read again by the last operator, so it is live beside 1 and 2. The state, 4, is live throughout.
    tensors = [tensor([1]), tensor([10]), tensor([100]), tensor([2]), tensor([1000], isVariable=True)]
    operators = [op("TILE", [0], [1]), op("TILE", [1], [2]), op("ADD_N", [2, 0, 4], [3])]
    assert peaks(read_file(written(tmp_path, graph(tensors, operators, [0], [3])))) == {0: 4 * 1111}


def shared_tensor(count):
    """A list of `count` tensors that are all the first, whose name is long."""
    data = bytearray(packed(graph([tensor([1], name="n" * 100_000), *[tensor([1])] * (count - 1)], [], [], [])))
    table = schema.Model.GetRootAs(data).Subgraphs(0)._tab
    offsets = np.frombuffer(data, "<u4", count, table.Vector(table.Offset(4)))
    offsets[:] = offsets[0] - 4 * np.arange(count)
    return bytes(data)


def huge_count():
    data = bytearray(packed(RELU))
    table = schema.Model.GetRootAs(data).Subgraphs(0)._tab
    struct.pack_into("<I", data, table.Vector(table.Offset(4)) - 4, 2**32 - 1)
    return bytes(data)


def overlapping_buffers():
    buffers = [table("Buffer", offset=2 + i, size=50_000) for i in range(100)]
    return packed(graph([tensor([1], buffer=1 + i) for i in range(100)], [], [], []), buffers=buffers) + bytes(60_000)


def with_relu(inputs):
    return packed(graph([tensor([1])] * 2, [op("RELU", inputs, [1])], [0], [1]))


def with_tensor(*args, **fields):
    return packed(graph([tensor(*args, **fields)], [], [], [0]), buffers=[bytes(8)])


DAMAGED = {
    "empty": (lambda: b"", "it is empty"),
    "other format": (lambda: b"PK\x03\x04" + bytes(100), "not a .tflite file"),
    "bundle": (lambda: b"LITERTLM" + bytes(100), "litert-lm unpack"),
    "root": (lambda: b"\xff\xff\xff\x7fTFL3" + bytes(100), "refers to byte"),
    "truncated": (lambda: packed(RELU)[:-40], "refers to byte"),
    "huge count": (huge_count, "refers to bytes"),
    "no subgraph": (packed, "no subgraph"),
    "shared tensor": (lambda: shared_tensor(500), "overlap or repeat"),
    "overlapping buffers": (overlapping_buffers, "overlap or repeat"),
    "tensor index": (lambda: with_relu([2]), "tensor 2, of 2"),
    "negative index": (lambda: with_relu([-2]), "tensor -2, of 2"),
    "buffer index": (lambda: with_tensor([1], buffer=2), "buffer 2, of 2"),
    "operator code": (lambda: packed(graph([], [table("Operator", opcodeIndex=3)], [], [])), "operator code 3"),
    "negative shape": (lambda: with_tensor([2, -3]), "impossible shape"),
    "absurd shape": (lambda: with_tensor([2**31 - 1, 0] * 3), "impossible shape"),
    "absurd rank": (lambda: with_tensor([1] * 1000), "1000 axes"),
    "short data": (lambda: with_tensor([3], buffer=1), "needs 12 bytes but has 8"),
    "missing callee": (lambda: packed(calling(5)), "does not have"),
    "cycle": (lambda: packed(calling(1), calling(2), calling(1)), "calls itself"),
    "deep calls": (lambda: packed(*map(calling, range(1, 600)), RELU), "deep"),
    "doubling calls": (lambda: packed(*(calling(i, i) for i in range(1, 50)), RELU), "overlap or repeat"),
}


@pytest.mark.parametrize("name", DAMAGED)
def test_damage_is_named(tmp_path, name):
    make, message = DAMAGED[name]
    (tmp_path / "m.tflite").write_bytes(make())
    with pytest.raises(ConversionError, match=message):
        read_file(tmp_path / "m.tflite")


def test_loading_reads_only_the_boundary(tmp_path):
    path = written(tmp_path, graph([tensor([2], name="x"), tensor([-5]), tensor([3])], [], [0], [2]))
    file = ModelFile()
    file.path.write_bytes(path.read_bytes())
    entry = (signature := file.signatures["serving_default"]).entry
    assert [(port.name, port.shape) for port in entry.inputs + entry.outputs] == [("x", (2,)), ("tensor_2", (3,))]
    assert (entry.key, signature.is_recorded) == (None, False)
