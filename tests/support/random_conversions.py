"""A seed picks a random graph and a way to convert it. `try_seed` converts it as a user would, and judges the file."""

import random
import re
import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import Dim

import torch2tfl
from support.converting import Function, assert_same
from support.random_graphs import program
from torch2tfl.options import MODES
from torch2tfl.results import Mismatch

TARGETS = [{}, {}, {"target": "gpu"}, {"target": "micro"}, {"min_runtime": "2.14"}]
SAMPLES = 12
DRAWS = 3
STATED_LIMITS = re.compile("should be dynamic|writes to an expanded tensor")
OUT_OF_RANGE = re.compile(r"the file holds only where|but the file takes \[")


@dataclass
class Case:
    """`sizes` has lengths for the dynamic axes, the example's first. `options` lacks only the calibration data."""

    source: str
    function: Any
    arguments: Any
    sizes: list[dict[int, int]]
    options: dict[str, Any]

    def __str__(self):
        return f"{self.source}\nshape {list(self.arguments()[0].shape)}, sizes {self.sizes}\n{self.options}"


def case(seed):
    rng = random.Random(f"conversion {seed}")
    options, mode = dict(rng.choice(TARGETS)), rng.choice([None, None, None, "int8", *MODES])
    image = rng.random() < 0.4
    shape = [rng.choice([1, 2, 3, 4, 6]) for _ in range(4 if image else rng.randint(2, 5))]
    if mode and len(shape) < 5 and rng.random() < 0.6:  # small weights stay float, and 4-bit ones come in blocks
        shape = [*(min(size, 3) for size in shape[:-1]), 32]
    if image:
        options["channels_last"] = True
    if mode:
        boundary = {"int8": ["int8", "uint8"], "int16x8": ["int16"]}.get(mode, [])
        options["quantize"] = torch2tfl.Quantization(mode, boundary=rng.choice(["float32"] * 3 + boundary))
    sizes = [{}]
    if rng.random() < (0.1 if options.get("target") == "micro" else 0.5):
        axes = sorted(rng.sample(range(len(shape)), rng.randint(1, min(len(shape), 3))))
        sizes = [{axis: rng.randint(*bounds) for axis in axes} for bounds in ((3, 5), (6, 11), (2, 8))]
        sizes += [sizes[0] | {axis: 1} for axis in axes] + [dict.fromkeys(axes, 1)]
        dims = {axis: rng.choice([Dim(f"n{axis}"), Dim.DYNAMIC, Dim.AUTO]) for axis in axes}
        last = dims.get(len(shape) - 1)
        options["dynamic_shapes"] = ((dims, dims, last and {0: last}),)
    torch.manual_seed(seed)
    return Case(*program(seed, rng.randint(3, 12), sizes, shape), sizes, options)


def try_seed(seed):
    """Says "converted", or why the conversion was rightly refused. Any fault is an exception."""
    chosen = case(seed)
    try:
        model = _converted(chosen, chosen.sizes)
    except torch2tfl.ConversionError as error:
        if not _is_legitimate(error, chosen.options):
            raise
        return f"refused: {error}"
    quantized = "quantize" in chosen.options
    for lengths in chosen.sizes:
        draws = [chosen.arguments(lengths) for _ in range(DRAWS if quantized else 1)]
        try:
            pairs = [(model(*arguments), chosen.function(*arguments)) for arguments in draws]
        except torch2tfl.ConversionError as error:
            if lengths is chosen.sizes[0] or not OUT_OF_RANGE.search(str(error)):
                raise
            continue
        if quantized:  # one draw may fall on the other side of a threshold
            assert any(all(map(_is_near, got, want)) for got, want in pairs), f"far from PyTorch at {lengths}"
        else:
            assert_same(*pairs[0], tolerance=1e-3, label=str(lengths))
    return "converted"


def _converted(chosen, sizes):
    """Calibration is at all of `sizes` that the file turns out to take."""
    options, quantization = dict(chosen.options), chosen.options.get("quantize")
    if quantization and quantization.modes[0].integer:
        options["calibration"] = [chosen.arguments(sizes[i % len(sizes)]) for i in range(SAMPLES)]
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return torch2tfl.convert(Function(chosen.function), chosen.arguments(), **options)
    except torch2tfl.ConversionError as error:
        sample = re.match(r"calibration sample (\d+)", str(error))
        if not sample or sample[1] == "1" or not OUT_OF_RANGE.search(str(error)):
            raise
        return _converted(chosen, [lengths for i, lengths in enumerate(sizes, 1) if i != int(sample[1])])


def _is_legitimate(error, options):
    if isinstance(error, Mismatch):  # for noise, and not for a file that fails to run or gives other shapes
        judged = [y for y in error.report.outputs if y.snr_db is not None or y.agreement is not None]
        return "quantize" in options and any(y.status == "mismatch" for y in judged)
    has_limits = "target" in options or "min_runtime" in options
    is_ours = re.search(r"bug in torch2tfl|torch.export cannot|operators? in Function cannot be converted", str(error))
    return bool(STATED_LIMITS.search(str(error))) or (has_limits and not is_ours)


def _is_near(got, want):
    """Off by less than half of its size. The graphs' values are around 1, so a smaller output is given more room."""
    error, size = (x.double().square().mean().sqrt().nan_to_num() for x in (got.double() - want.double(), want))
    return (
        got.shape == want.shape
        and got.dtype == want.dtype
        and torch.equal(got.isfinite(), want.isfinite())
        and error <= size / 2 + 0.1
    )
