import collections
import gc
import json
import os
import shutil
import subprocess
import sys
import tempfile

import pytest
import torch
from torch import nn

import torch2tfl
from torch2tfl import ConversionError

X = torch.randn(2, 3)
Pair = collections.namedtuple("Pair", "low high")


class Nested(nn.Module):
    def forward(self, x, extras, scale=1.0, *, flip=False):
        y = (x + extras["bias"]) * scale
        return {"range": Pair(y - 1, y + 1), "rest": [None, 7, -y if flip else y], "limit": float("inf")}


class Accumulator(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.ones(2, 3))

    def forward(self, x):
        self.total.add_(x)
        return self.total * 2


@pytest.fixture(scope="module")
def nested():
    return torch2tfl.convert(Nested(), (X, {"bias": X + 1}, 2.0), {"flip": True})


@pytest.fixture
def saved(nested, tmp_path):
    nested.save(tmp_path / "nested.tflite")
    return tmp_path / "nested.tflite"


def assert_is_nested(model):
    x, extras = torch.randn(2, 3), {"bias": torch.randn(2, 3)}
    got, want = model(x, scale=2.0, extras=extras, flip=True), Nested()(x, extras, 2.0, flip=True)
    assert list(got) == list(want) and got["rest"][:2] == [None, 7] and got["limit"] == float("inf")
    torch.testing.assert_close((got["range"].high, got["rest"][2]), (want["range"].high, want["rest"][2]))


def test_call_takes_and_returns_what_the_module_does(nested, saved):
    assert_is_nested(nested)
    assert_is_nested(nested.signatures["serving_default"])
    assert_is_nested(torch2tfl.load(saved))
    assert isinstance(nested(X, {"bias": X.numpy()})["range"], Pair)


def test_signatures(nested):
    signature = nested.signatures["serving_default"]
    assert [(spec.name, spec.shape, spec.dtype) for spec in signature.inputs] == [
        ("x", (2, 3), "float32"),
        ("extras_bias", (2, 3), "float32"),
    ]
    assert [spec.name for spec in signature.outputs] == ["range_low", "range_high", "rest_2"]


@pytest.mark.parametrize(
    ("args", "kwargs", "expected"),
    [
        ((X, {"bias": X}, 3.0), {}, "scale is 3.0, but the file was converted with 2.0"),
        ((X, {}), {}, r"extras\['bias'\] is missing"),
        ((X, {"bias": X}), {"gain": X}, "gain was not among"),
        ((X, {"bias": X}), {"x": X}, "both by position and by name"),
        ((X, {"bias": X}, 2.0, True), {}, "4 positional"),
        ((X.t(), {"bias": X}), {}, r"shape \[3, 2\], but the file takes \[2, 3\]"),
        ((X.long(), {"bias": X}), {}, "is int64, but the file takes float32"),
        (("text", {"bias": X}), {}, "must be a tensor"),
    ],
)
def test_bad_call(nested, args, kwargs, expected):
    with pytest.raises(ConversionError, match=expected):
        nested(*args, **kwargs)


def test_state_starts_fresh_although_verified():
    module = Accumulator()
    model = torch2tfl.convert(module, X)
    for _ in range(3):
        x = torch.randn(2, 3)
        torch.testing.assert_close(model(x), module(x))


def test_model_does_not_follow_its_module_and_bytes_repeat():
    module = nn.Linear(3, 4)
    model = torch2tfl.convert(module, X, verify=False)
    assert bytes(model) == bytes(torch2tfl.convert(module, X, verify=False))
    want = module(X).detach()
    nn.init.zeros_(module.weight)
    torch.testing.assert_close(model(X), want)


def test_temporary_file_goes_with_the_last_user(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    signature = torch2tfl.convert(nn.ReLU(), X).signatures["serving_default"]
    gc.collect()
    assert torch.equal(signature(X), X.relu())
    assert list(tmp_path.glob("*.tflite"))
    del signature
    gc.collect()
    assert not list(tmp_path.glob("*.tflite"))


def test_save_gives_ordinary_permissions(nested, saved):
    (saved.parent / "plain").touch()
    assert saved.stat().st_mode == (saved.parent / "plain").stat().st_mode
    assert saved.read_bytes() == bytes(nested)


@pytest.mark.parametrize(
    ("failure", "raised"), [(OSError(28, "No space left"), ConversionError), (KeyboardInterrupt(), KeyboardInterrupt)]
)
def test_failed_save_leaves_the_old_file(nested, tmp_path, monkeypatch, failure, raised):
    def copy_half(_, target):
        target.write_bytes(b"half")
        raise failure

    (tmp_path / "old.tflite").write_bytes(b"old")
    monkeypatch.setattr(shutil, "copyfile", copy_half)
    with pytest.raises(raised):
        nested.save(tmp_path / "old.tflite")
    assert os.listdir(tmp_path) == ["old.tflite"]
    assert (tmp_path / "old.tflite").read_bytes() == b"old"


def test_save_to_a_bad_place(nested, tmp_path):
    for path in (tmp_path, tmp_path / "missing" / "out.tflite"):
        with pytest.raises(ConversionError, match="cannot write"):
            nested.save(path)


def test_loaded_model_survives_its_file(saved):
    model = torch2tfl.load(saved)
    saved.write_bytes(b"overwritten")
    assert_is_nested(model)


def test_file_without_our_record(saved):
    saved.write_bytes(saved.read_bytes().replace(b"\x09\0\0\0torch2tfl\0", b"\x09\0\0\0other_key\0"))
    outputs = torch2tfl.load(saved)(X, extras_bias=X)
    assert list(outputs) == ["range_low", "range_high", "rest_2"]
    torch.testing.assert_close(outputs["rest_2"], -4 * X)
    assert torch2tfl.verify(Nested(), saved, (X, {"bias": X}, 2.0), {"flip": True})


@pytest.mark.parametrize(
    ("damage", "expected"),
    [
        (lambda data: b"", "not a .tflite file"),
        (lambda data: b"PK\x03\x04" + data[8:], "not a .tflite file"),
        (lambda data: data[: len(data) // 2], "truncated"),
        (lambda data: data.replace(b'{"version":1', b'{"version":9'), "newer torch2tfl"),
        (lambda data: data.replace(b'"kind":"tensor"', b'"kind":"tonsil"'), "record is damaged"),
        (lambda data: data.replace(b'"name":"x"', b'"name":"y"'), "does not describe"),
    ],
)
def test_damaged_file(saved, damage, expected):
    saved.write_bytes(damage(saved.read_bytes()))
    with pytest.raises(ConversionError, match=expected):
        torch2tfl.load(saved)


def test_missing_file(tmp_path):
    with pytest.raises(ConversionError, match="cannot read"):
        torch2tfl.load(tmp_path / "missing.tflite")


def test_stored_record_keeps_its_format():
    data = bytes(torch2tfl.convert(nn.ReLU(), X, dynamic_shapes=[{0: torch.export.Dim("n", max=9)}], verify=False))
    record, _ = json.JSONDecoder().raw_decode(data[data.index(b'{"version"') :].decode("latin-1"))
    tensor = {"kind": "tensor", "dtype": "float32", "shape": [{"size": "n"}, 3]}
    interface = {
        "positional": ["input"],
        "inputs": {"kind": "dict", "keys": ["input"], "children": [{**tensor, "name": "input"}]},
        "outputs": {**tensor, "name": "output"},
        "sizes": [{"name": "n", "low": 1, "high": 9, "example": 2}],
    }
    assert record == {"version": 1, "signatures": {"serving_default": interface}}


def test_interpreter_is_imported_only_to_run_and_stays_quiet():
    script = (
        "import sys, torch, torch2tfl\n"
        "model = torch2tfl.convert(torch.nn.Linear(2, 2), torch.ones(1, 2), verify=False)\n"
        "assert model.signatures and 'ai_edge_litert' not in sys.modules\n"
        "model(torch.ones(1, 2))"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.skipif(os.name != "posix", reason="Windows has no such permissions")
@pytest.mark.parametrize("mode", [0o600, 0o444, 0o775])
@pytest.mark.parametrize("name", ["old.tflite", "old.cc"])
def test_a_replaced_file_keeps_its_permissions(nested, tmp_path, name, mode):
    (old := tmp_path / name).touch()
    old.chmod(mode)
    (link := tmp_path / f"link-{name}").symlink_to(old)
    nested.save(link)
    assert link.is_symlink() and old.stat().st_size and old.stat().st_mode & 0o777 == mode


@pytest.mark.parametrize("name", ["out.litertlm", "OUT.LiteRTLM"])
def test_a_plain_model_is_never_saved_as_a_bundle(nested, tmp_path, name):
    with pytest.raises(ConversionError, match="only a language model"):
        nested.save(tmp_path / name)
    assert not os.listdir(tmp_path)
