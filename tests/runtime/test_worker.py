"""A crash of the interpreter is a refusal, and the worker process that takes the blow is never in the way."""

import functools
import gc
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from torch import nn

import torch2tfl
from support.made_files import graph, op, tensor, written
from torch2tfl import ConversionError
from torch2tfl.model import file_of
from torch2tfl.runtime import Crashed, Isolated, worker
from torch2tfl.verification.intermediates import ProbingSession

X = torch.randn(2, 3)
linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc, or forks")


class Twice(nn.Module):
    def forward(self, x):
        return x + x


@pytest.fixture
def aborting(tmp_path):
    """ADD on int8 without scales aborts."""
    return written(tmp_path, graph([tensor([2], "INT8")] * 2, [op("ADD", [0, 0], [1], "Add")], [0], [1]))


def calling(function, *args):
    return Isolated(functools.partial, function, *args)


def worker_pid():
    return calling(os.getpid).call("__call__")


def eventually(condition):
    for _ in range(3000):
        if condition():
            return True
        time.sleep(0.01)
    return False


def has_ended(pid):
    try:
        with open(f"/proc/{pid}/stat") as stat:
            return stat.read().rpartition(")")[2].split()[0] == "Z"
    except (FileNotFoundError, ProcessLookupError):
        return True


def test_an_abort_fails_verification_and_the_next_model_converts(aborting):
    report = torch2tfl.verify(Twice(), aborting, torch.ones(2, dtype=torch.int8))
    assert not report and "the interpreter crashed" in report.failures[0]
    assert torch.equal(torch2tfl.convert(Twice(), X)(X), X + X)


def test_an_abort_while_probing_is_a_refusal(aborting):
    file = file_of(aborting)
    (signature,) = file.signatures.values()
    with pytest.raises(ConversionError, match="crashed"):
        signature.run(ProbingSession(file.path, "builtin"), {signature.inputs[0].name: np.ones(2, np.int8)})


@linux
@pytest.mark.parametrize("options", [{}, {"quantize": torch2tfl.Quantization("int8", min_snr=20), "verify": False}])
def test_a_segmentation_fault_refuses_the_conversion(monkeypatch, options):
    ask = worker._Worker.ask

    def fatal(self, verb, *rest):
        if verb == "call":
            self._process.send_signal(signal.SIGSEGV)
        return ask(self, verb, *rest)

    monkeypatch.setattr(worker._Worker, "ask", fatal)
    calibration = [torch.randn(2, 3) for _ in range(16)] if options else None
    with pytest.raises(ConversionError, match=r"crashed \(Segmentation fault"):
        torch2tfl.convert(nn.Linear(3, 4), X, calibration=calibration, **options)


def test_a_crash_gives_its_last_words_and_spares_other_objects():
    other, doomed = Isolated(list, "ab"), calling(exec, "import os; os.write(2, b'bad \\x1b heap\\n'); os._exit(7)")
    for _ in range(2):
        with pytest.raises(Crashed, match=r"\(exit status 7\): bad \\x1b heap$"):
            doomed.call("__call__")
    assert other.call("pop") == "b"


def test_a_crash_on_closing_is_raised():
    doomed = Isolated(eval, "type('Doomed', (), {'__del__': lambda self: __import__('os').abort()})()")
    with pytest.raises(Crashed):
        doomed.close()


def test_an_exception_is_passed_on_and_the_worker_is_kept():
    gc.collect()  # so that no earlier test's worker comes back in between
    while worker._idle:  # one that has computed in float16 has torch
        worker._idle.pop().discard()
    first, empty = worker_pid(), Isolated(list)
    with pytest.raises(IndexError):
        empty.call("pop")
    empty.close()
    torch2tfl.convert(Twice(), X)
    assert worker_pid() == first != os.getpid()
    assert calling(eval, "'torch' in __import__('sys').modules").call("__call__") is False


@linux
def test_a_worker_that_died_while_idle_is_replaced():
    os.kill(worker_pid(), signal.SIGKILL)
    assert torch2tfl.verify(Twice(), torch2tfl.convert(Twice(), X), X)


@linux
def test_an_interrupted_call_leaves_no_answer_for_the_next():
    slow = calling(exec, f"import os, time; os.kill({os.getpid()}, {signal.SIGINT:d}); time.sleep(600)")
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        slow.call("__call__")
    signal.signal(signal.SIGINT, before)
    slow.close()
    assert Isolated(list, "ab").call("pop") == "b"


@linux
def test_a_forked_child_has_its_own_worker_and_leaves_its_parents_alone():
    gc.collect()
    model, held, idle = torch2tfl.convert(Twice(), X), Isolated(list, "ab"), worker_pid()
    if not (child := os.fork()):
        try:
            works = worker_pid() != idle and torch2tfl.verify(Twice(), model, X) and torch2tfl.convert(Twice(), X)
            held.release()
            file_of(model).remove()
            os._exit(0 if works else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert (held.call("pop"), worker_pid()) == ("b", idle)
    assert torch.equal(model(X), X + X)


@linux
@pytest.mark.parametrize("ending", ["pass", "os.kill(os.getpid(), 15)", "busy.call('__call__')"])
def test_the_worker_and_the_files_go_with_the_parent(tmp_path, ending):
    script = (
        "import functools, os\n"
        "from torch2tfl.runtime import Isolated, ModelFile\n"
        "file = ModelFile()\n"
        "print(Isolated(functools.partial, os.getpid).call('__call__'), flush=True)\n"
        "busy = Isolated(functools.partial, exec, f'import os; os.kill({os.getpid()}, 9)\\nwhile True: pass')\n"
    )
    command = [sys.executable, "-X", "dev", "-c", script + ending]
    result = subprocess.run(command, capture_output=True, env=os.environ | {"TMPDIR": str(tmp_path)})
    assert result.stderr == b""
    assert eventually(lambda: has_ended(int(result.stdout)))
    assert os.listdir(tmp_path) == []


def test_what_python_prints_on_starting_is_not_taken_for_an_answer(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("print('Welcome', end='', flush=True)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(worker, "_idle", [])
    assert Isolated(list, "ab").call("pop") == "b"
