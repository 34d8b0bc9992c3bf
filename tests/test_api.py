"""The public functions leave the caller's process running, and as it was."""

import gc
import logging
import os
import signal
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import torch2tfl
from support.converting import Function
from torch2tfl import ConversionError
from torch2tfl.sources.versions import NEWEST_TORCH

X = torch.randn(3, 4)


def process_state():
    patched = nn.Module.__call__, nn.Module.__getattr__, torch.backends.opt_einsum.is_available
    switches = torch.backends.mha.get_fastpath_enabled(), torch.backends.mkldnn.enabled, torch.compiler.is_exporting()
    output = logging.root.manager.disable, sys.stderr, os.fstat(2).st_ino, list(warnings.filters)
    switches += gc.get_threshold()
    return patched, switches, output, dict(torch.ops.aten.lstm.input.py_kernels), signal.getsignal(signal.SIGTERM)


def test_threads_convert_and_call_while_another_runs_torch():
    def net():
        return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU()).eval()

    shared = net()
    model, done = torch2tfl.convert(shared, X), threading.Event()
    before, expected = process_state(), model(X)

    def convert(number):
        own = torch2tfl.convert(module := net(), X)
        torch.testing.assert_close(own(X), module(X))
        return bytes(torch2tfl.convert(shared, X)) == bytes(model) and torch2tfl.verify(shared, model, X)

    def bystander():
        module = nn.Sequential(nn.Linear(4, 4), nn.GRU(4, 4))
        want = module(X)[0]
        while not done.wait(0.002):
            torch.testing.assert_close((module(X)[0], model(X)), (want, expected))

    with ThreadPoolExecutor(4) as pool:
        watching = pool.submit(bystander)
        try:
            assert all(pool.map(convert, range(3)))
        finally:
            done.set()
        watching.result()
    assert process_state() == before


@pytest.mark.parametrize("when", ["export", "verification", "calibration"])
def test_an_exit_is_a_refusal(when):
    def forward(x):
        if when == ("export" if torch.compiler.is_exporting() else "verification"):
            sys.exit(0)
        return x + 1

    def samples():
        yield X
        sys.exit(0)

    torch2tfl.convert(nn.ReLU(), X)
    before, options = process_state(), {"quantize": "int8", "calibration": samples()} if when == "calibration" else {}
    with pytest.raises(ConversionError, match=r"called sys.exit\(0\)") as refusal:
        torch2tfl.convert(Function(forward), X, **options)
    assert [(one.file, one.code) for one in refusal.value.problems] == [(__file__, "sys.exit(0)")]
    assert process_state() == before


def test_the_exit_of_the_programs_own_signal_handler_is_obeyed():
    before = signal.signal(signal.SIGTERM, lambda *_: sys.exit(3))
    try:
        with pytest.raises(SystemExit):
            torch2tfl.convert(Function(lambda x: signal.raise_signal(signal.SIGTERM) or x), X)
    finally:
        signal.signal(signal.SIGTERM, before)


def test_an_untested_torch_gets_a_notice(monkeypatch):
    major, minor = NEWEST_TORCH
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(f"{major}.{minor}.9"))
    assert not torch2tfl.check(nn.ReLU(), X).notices
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(f"{major}.{minor + 1}.0a0+git"))
    with pytest.warns(UserWarning, match=f"is newer than {major}.{minor}, the last"):
        torch2tfl.convert(nn.ReLU(), X)
    with pytest.warns(UserWarning, match="is newer than") as seen, pytest.raises(ConversionError):
        torch2tfl.convert(nn.Linear(1, 1), X)
    assert seen[0].filename == __file__
