"""The text of MODEL, --input, --dim and --model-arg."""

from pathlib import Path

import pytest

from torch2tfl.errors import WrongUsage
from torch2tfl.sources.arguments import DimArgument, ModelArgument, parse_arguments, parse_input, parse_model


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "text",
    [
        "1,3,8,8",
        "1x3x8x8",
        "1X3X8X8",
        "1 x 3 x 8 x 8",
        "1\N{MULTIPLICATION SIGN}3\N{MULTIPLICATION SIGN}8 \N{MULTIPLICATION SIGN} 8",
        "1*3*8*8",
        "1 3 8 8",
        " 1, 3, 8, 8, ",
        "[1, 3, 8, 8]",
        "(1,3,8,8,)",
        "torch.Size([1, 3, 8, 8])",
        "image = [1, 3, 8, 8] : float32",
    ],
)
def test_shape_spellings(text):
    assert parse_input(text).shape == (1, 3, 8, 8)


@pytest.mark.parametrize(
    ("text", "name", "shape", "dtype"),
    [
        ("ids=batch,max_len:long", "ids", ("batch", "max_len"), "int64"),
        ("Nx3xHxW:torch.float", "", ("N", 3, "H", "W"), "float32"),
        ("x=index:FP16", "x", ("index",), "float16"),
        ("flag=[]:bool", "flag", (), "bool"),
        ("(5,):np.int32", "", (5,), "int32"),
    ],
)
def test_names_and_dtypes(text, name, shape, dtype):
    given = parse_input(text)
    assert (given.name, given.shape, given.dtype) == (name, shape, dtype)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "a size is missing"),
        ("1,,3", "a size is missing"),
        ("1,0", "'0' is not a size"),
        ("1,2.5", "'2.5' is not a size"),
        ("[1,3", r"'\[1' is not a size"),
        ("-1,3", "give it a name"),
        ("None,3", "give it a name"),
        ("1xcontext", "commas"),
        ("1,3:complex64", "not one of the dtypes"),
        ("cat.png", "npy"),
        ("absent.npy", "does not exist"),
    ],
)
def test_bad_input(text, message):
    with pytest.raises(WrongUsage, match=message):
        parse_input(text)


@pytest.mark.parametrize("drive", ["C:\\data\\", "C:"])
def test_drive_colons_are_part_of_a_path(drive):
    array, model = Path(f"{drive}x.npy"), Path(f"{drive}net.py")
    array.touch()
    model.touch()
    assert parse_input(str(array)).file == array
    given = parse_input(f"x={array}:float32")
    assert (given.name, given.file, given.dtype) == ("x", array, "float32")
    assert parse_model(str(model)) == ModelArgument("file", str(model))
    assert parse_model(f"{model}:Net") == ModelArgument("file", str(model), "Net")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("absent.py", "does not exist"),
        ("resnet18", "timm:NAME"),
        ("hf:", "name"),
        ("hf:./absent", "no folder"),
        ("a.tflite", "comes first"),
    ],
)
def test_bad_model(text, message):
    with pytest.raises(WrongUsage, match=message):
        parse_model(text)


@pytest.mark.parametrize(
    ("text", "expected"),
    [("8", (8, 1, None)), ("2..9", (None, 2, 9)), ("8:0..", (8, 0, None)), ("8 : ..9", (8, 1, 9))],
)
def test_dim(text, expected):
    assert parse_arguments("timm:x", ["n,3"], [f"n={text}"]).dims == {"n": DimArgument(*expected)}


@pytest.mark.parametrize(
    ("text", "message"),
    [("n=9..2", "above its start"), ("n=9:1..4", "within"), ("n=1-4", "a range"), ("m=2", "no --input"), ("n", "=")],
)
def test_bad_dim(text, message):
    with pytest.raises(WrongUsage, match=message):
        parse_arguments("timm:x", ["n,3"], [text])


def test_model_args_are_literals_or_text():
    texts = ["a=3", "b=1e-3", "c=false", "d=[1, 2]", "e=gelu", "f='7'", "g=x=y/z", "h=None"]
    expected = {"a": 3, "b": 0.001, "c": False, "d": [1, 2], "e": "gelu", "f": "7", "g": "x=y/z", "h": None}
    assert parse_arguments("timm:x", model_args=texts).model_args == expected
