"""No file is deleted or replaced while it is open or mapped, which Windows forbids; and none is left behind."""

import contextlib
import gc
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from click.testing import CliRunner
from torch import nn

import torch2tfl
from support.language_models import tiny, tokenizer
from support.model_files import NET, folder, write  # noqa: F401
from torch2tfl import ConversionError
from torch2tfl.cli import main
from torch2tfl.fileformat import temporary
from torch2tfl.fileformat.reader import read_file
from torch2tfl.model import file_of

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
X = torch.randn(2, 3)


def files_in_use():
    """By this process and its children."""
    children = " ".join(path.read_text() for path in Path("/proc/self/task").glob("*/children")).split()
    found = set()
    for process in (Path("/proc", pid) for pid in ("self", *children)):
        found |= {line.split(maxsplit=5)[-1] for line in (process / "maps").read_text().splitlines()}
        for descriptor in (process / "fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                found.add(os.readlink(descriptor))
    return found


@pytest.fixture
def removed(tmp_path, monkeypatch):
    """The files that were deleted or replaced. At the end, none was in use then, and no temporary one is left."""
    seen, in_use = [], []

    def watch(owner, name):
        original = getattr(owner, name)

        def watched(*paths, dir_fd=None, **options):
            base = os.getcwd() if dir_fd is None else os.readlink(f"/proc/self/fd/{dir_fd}")
            touched = [path for path in (os.path.realpath(Path(base, one)) for one in paths) if os.path.isfile(path)]
            seen.extend(touched)
            in_use.extend(files_in_use().intersection(touched))
            return original(*paths, **options, **({} if dir_fd is None else {"dir_fd": dir_fd}))

        monkeypatch.setattr(owner, name, watched)

    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    for owner, name in ((os, "unlink"), (os, "replace"), (Path, "unlink")):
        watch(owner, name)
    yield seen
    gc.collect()
    temporary.remove(temporary.new_file(""))  # takes along those that were still in use
    assert seen and not in_use
    assert not list(scratch.glob("torch2tfl-*"))


def run(*words, status=0):
    result = CliRunner().invoke(main, words, catch_exceptions=False)
    assert result.exit_code == status, result.output


def test_a_model_that_was_called_is_saved_over_its_own_file_and_freed(removed):
    torch2tfl.convert(nn.Linear(3, 4), X).save("out.tflite")
    model = torch2tfl.load("out.tflite")
    model(X)
    model.save("out.tflite")
    path, session = file_of(model).path, file_of(model).new_session()
    assert str(path) in files_in_use()
    del model
    assert str(path) in removed
    session.close()


def test_a_file_whose_weights_are_still_being_read_goes_later(removed):
    model = torch2tfl.convert(nn.Linear(3, 4), X, verify=False)
    path = file_of(model).path
    contents = read_file(path)
    del model
    assert path.exists() and contents.subgraphs


def test_refusals(removed):
    class Fickle(nn.Linear):
        def forward(self, x):
            return super().forward(x) + (1 if torch.compiler.is_exporting() else 2)

    with pytest.raises(ConversionError, match="not match"):
        torch2tfl.convert(Fickle(3, 4), X)
    Path("cut.tflite").write_bytes(bytes(torch2tfl.convert(nn.Linear(3, 4), X))[:300])
    with pytest.raises(ConversionError, match="truncated"):
        torch2tfl.load("cut.tflite")


def test_the_commands(removed):
    safetensors.torch.save_file({"fc.weight": torch.randn(4, 3), "fc.bias": torch.randn(4)}, "w.safetensors")
    np.savez("data.npz", x=torch.randn(16, 2, 3).numpy())
    source = write(NET), "--input", "2x3", "--weights", "w.safetensors"
    budget = "--quantize", "int8", "--calibration", "data.npz", "--min-snr", "20"
    for flags in ((), budget):
        run("convert", *source, "out.tflite", "--report", "page.html", *flags)
    run("verify", "net.py", "out.tflite", "--report", "page.html", status=1)
    run("check", *source, "--target", "gpu")
    run("inspect", "out.tflite", "--time")


def test_a_bundle(removed):
    tiny().save_pretrained("model")
    tokenizer().save_pretrained("model")
    run("convert", "hf:./model", "out.litertlm", "--context", "40", "--prefill", "12", "--no-verify")
    run("verify", "hf:./model", "out.litertlm")


def test_sigterm_while_saving_leaves_nothing(tmp_path):
    terminate = """
        import os, shutil
        def half(source, target):
            assert len(os.listdir("scratch")) and target.write_bytes(b"half")
            os.kill(os.getpid(), 15)
        shutil.copyfile = half
    """
    os.mkdir("scratch")
    Path("out.tflite").write_bytes(b"old")
    words = "convert", write(NET, terminate), "out.tflite", "--input", "2x3", "--no-verify"
    variables = {"TMPDIR": str(tmp_path / "scratch"), "PYTHONDONTWRITEBYTECODE": "1"}
    result = subprocess.run([sys.executable, "-m", "torch2tfl", *words], env=os.environ | variables)
    assert result.returncode == -signal.SIGTERM
    assert sorted(path.name for path in tmp_path.rglob("*") if path.is_file()) == ["net.py", "out.tflite"]
    assert Path("out.tflite").read_bytes() == b"old"
