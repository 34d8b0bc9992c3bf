"""Fourier transforms of any length, as matrix products. RFFT2D takes only powers of two, and has no inverse."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch2tfl.decomps.complex_numbers import joined, parts
from torch2tfl.decomps.operands import replaced
from torch2tfl.decomps.registry import aten, register_complex, register_decomp
from torch2tfl.decomps.tracing.symbols import item
from torch2tfl.ir.sizes import Size, ceil_div, greatest, known, least, same, static
from torch2tfl.ops import tfl

LONGEST_TABLE = 512  # a longer transform is made of shorter ones


def _register(*ops: Any) -> Callable[[Any], Any]:
    return lambda rule: register_complex(*ops)(register_decomp(*ops)(rule))


def _cut(x: Tensor, length: Size, start: Size = 0, dim: int = -1) -> Tensor:
    """`narrow` for bounds that are certain to fit. Clamping dynamic ones makes expressions that take minutes."""
    if same(length, x.shape[dim]):
        return x
    if x.is_complex():
        return joined(*(_cut(part, length, start, dim) for part in parts(x)))
    axis = dim % x.ndim
    return tfl.slice(x, begin=replaced([0] * x.ndim, axis, start), size=replaced(x.shape, axis, length))


def _extended(x: Tensor, extra: Size, dim: int = -1) -> Tensor:
    if same(extra, 0):
        return x
    if x.is_complex():
        return joined(*(_extended(part, extra, dim) for part in parts(x)))
    return tfl.pad(x, before=[0] * x.ndim, after=replaced([0] * x.ndim, dim % x.ndim, extra))


def _resized(x: Tensor, length: Size) -> Tensor:
    missing = length - x.shape[-1]
    return _cut(_extended(x, greatest(missing, 0)), length)


def _roots(powers: Tensor, n: Size, sign: int, scale: Any = 1.0) -> Tensor:
    """scale * exp(sign * 2 pi i * powers / n). The real ones are exactly real, or a phase of pi might become -pi."""
    steps = (powers + n // 2) % n - n // 2
    angle = steps.double() * (sign * 2 * math.pi) / n
    return torch.complex((angle.cos() * scale).float(), (angle.sin() * (steps * 2 != -n) * scale).float())


def _grid(rows: Size, columns: Size) -> Tensor:
    return torch.arange(rows)[:, None] * torch.arange(columns)


def _by_table(z: Tensor, n: Size, bins: Size, sign: int, scale: Any = 1.0) -> Tensor:
    return z @ _roots(_grid(z.shape[-1], bins), n, sign, scale)


def _by_factors(z: Tensor, first: Size, second: Size, bins: Size, sign: int, scale: Any, each: Any) -> Tensor:
    """Cooley and Tukey's transform of length `first * second`, from transforms of those two lengths."""
    n = first * second
    rows, wanted = (ceil_div(z.shape[-1], second), ceil_div(bins, first)) if static(n, z.shape[-1]) else (first, second)
    columns = each(_extended(z, rows * second - z.shape[-1]).unflatten(-1, (rows, second)).mT, first, first, sign)
    turned = columns * _roots(_grid(second, first), n, sign)
    return _cut(each(turned.mT, second, wanted, sign, scale).mT.flatten(-2), bins)


def _by_convolution(z: Tensor, n: Size, bins: Size, sign: int, scale: Any) -> Tensor:
    """Bluestein's transform, for a length that is dynamic or has no factors: a convolution with a chirp."""
    length = z.shape[-1]
    if static(length, bins):
        side, each = math.isqrt(length + bins) // 16 * 16 + 16, _transform
    else:
        side, each = item(torch.scalar_tensor(length + bins).sqrt().int() + 1, 1), _by_table

    def chirp(at: Tensor) -> Tensor:
        return _roots(at * at, 2 * n, sign)

    def transform(x: Tensor, count: Size, sign: int, scale: Any = 1.0) -> Tensor:
        return _by_factors(x, side, side, count, sign, scale, each)

    size = side * side
    at = torch.arange(size)
    kernel = transform(chirp(torch.where(at < bins, at, size - at)).conj(), size, -1)
    spectrum = transform(z * chirp(torch.arange(length)), size, -1) * kernel
    return transform(spectrum, bins, 1, scale / torch.scalar_tensor(size)) * chirp(torch.arange(bins))


def _transform(z: Tensor, n: Size, bins: Size, sign: int, scale: Any = 1.0) -> Tensor:
    """The first `bins` frequencies along the last axis, which is cut or padded to the length `n`."""
    z = z if known(z.shape[-1] <= n) else _resized(z, n)
    if known(n <= LONGEST_TABLE):
        return _by_table(z, n, bins, sign, scale)
    factor = max(k for k in range(1, math.isqrt(n) + 1) if n % k == 0) if static(n) else 1
    if factor > 1:
        result = _by_factors(z, factor, n // factor, bins, sign, scale, _transform)
    else:
        result = _by_convolution(z, n, bins, sign, scale)
    if z.is_complex() or (static(n) and n.bit_count() == 1):
        return result
    real, imag = parts(result)
    return joined(real, imag.masked_fill(torch.arange(bins) * 2 % n == 0, 0))


def _to_real(z: Tensor, n: Size, sign: int, scale: Any) -> Tensor:
    """From one half of a symmetric spectrum, in which each frequency but the first and the middle stands for two."""
    z = z if known(z.shape[-1] <= n // 2 + 1) else _resized(z, n // 2 + 1)
    counts = torch.where(torch.arange(z.shape[-1]) * 2 % n == 0, 1.0, 2.0)
    return parts(_transform(z * counts, n, n, sign, scale))[0]


def _scale(n: Size, norm: str | None, inverse: bool) -> Any:
    power = -0.5 if norm == "ortho" else -1 if inverse != (norm == "forward") else 0
    return 1.0 if not power else (n if static(n) else torch.scalar_tensor(n)) ** power


def _register_family(name: str, inverse: bool, halved: str = "") -> None:
    """`halved` says whether the "input" or the "output" holds only half of the last axis."""
    sign = 1 if inverse else -1

    def many(z: Tensor, sizes: Any = None, dims: Any = None, norm: str | None = None) -> Tensor:
        dims = range(-len(sizes or z.shape), 0) if dims is None else dims
        z = z if z.is_complex() else z.float()
        steps = list(enumerate(zip(dims, sizes or [-1] * len(dims), strict=True), 1))
        for count, (dim, n) in steps if halved == "input" else reversed(steps):
            z, half = z.movedim(dim, -1), halved if count == len(steps) else ""
            if same(n, -1):
                n = 2 * (z.shape[-1] - 1) if half == "input" else z.shape[-1]
            if half == "input":
                z = _to_real(z, n, sign, _scale(n, norm, inverse))
            else:
                z = _transform(z, n, n // 2 + 1 if half else n, sign, _scale(n, norm, inverse))
            z = z.movedim(-1, dim)
        return z if steps else z.to(torch.complex64)

    def one(z: Tensor, n: Size | None = None, dim: int = -1, norm: str | None = None) -> Tensor:
        return many(z, None if n is None else [n], [dim], norm)

    def two(z: Tensor, sizes: Any = None, dims: Sequence[int] = (-2, -1), norm: str | None = None) -> Tensor:
        return many(z, sizes, dims, norm)

    for suffix, rule in (("", one), ("2", two), ("n", many)):
        _register(getattr(aten, f"fft_{name}{suffix}"))(rule)


_register_family("fft", inverse=False)
_register_family("ifft", inverse=True)
_register_family("rfft", inverse=False, halved="output")
_register_family("ihfft", inverse=True, halved="output")
_register_family("hfft", inverse=False, halved="input")
_register_family("irfft", inverse=True, halved="input")


def _shift(sign: int) -> Callable[..., Tensor]:
    def rule(z: Tensor, dims: Sequence[int] | None = None) -> Tensor:
        dims = list(range(z.ndim) if dims is None else dims)
        return z.roll([sign * (z.shape[dim] // 2) for dim in dims], dims) if dims else z

    return rule


_register(aten.fft_fftshift)(_shift(1))
_register(aten.fft_ifftshift)(_shift(-1))


def _window(window: Tensor | None, length: int, n: int) -> Tensor:
    before = (n - length) // 2
    return pad(torch.ones(length) if window is None else window, (before, n - length - before))


def _frames(x: Tensor, n: int, hop: int, count: Size) -> Tensor:
    """[batch, count, n], by copying whole hops rather than single samples."""
    span = ceil_div(n, hop)
    if span > 16:
        return _cut(x.unfold(-1, n, hop), count, dim=1)
    hops = _cut(_extended(x, span * hop - n), (count + span - 1) * hop).reshape(x.shape[0], count + span - 1, hop)
    return torch.cat([_cut(hops, count, k, dim=1)[..., : n - k * hop] for k in range(span)], -1)


def _overlapped(frames: Tensor, hop: int) -> Tensor:
    """The sum of [batch, count, n] frames, each a hop after the last."""
    batch, count, n = frames.shape
    span = ceil_div(n, hop)
    pieces = _resized(frames, span * hop).reshape(batch, count, span, hop).transpose(1, 2)
    # Read back with rows that are one hop shorter, each row of pieces starts a hop later than the one before.
    length = (count + span - 1) * hop
    skewed = _cut(_extended(pieces, span, dim=2).flatten(1), span * length).reshape(batch, span, length)
    return _cut(skewed.sum(1), (count - 1) * hop + n)


@_register(aten.stft.center)
def centred_stft(
    x: Tensor,
    n: int,
    hop: int | None = None,
    width: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    mode: str = "reflect",
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> Tensor:
    hop, width, signals = hop or n // 4, width or n, x if x.ndim == 2 else x[None]
    margin = n // 2 if center else (n - width) // 2 if align_to_window else 0
    count = (x.shape[-1] - width if align_to_window and not center else x.shape[-1] + 2 * margin - n) // hop + 1
    if margin:
        signals = pad(signals[None], (margin, margin), mode)[0]
    frames = _frames(signals, n, hop, count) * _window(window, width, n)
    bins = n // 2 + 1 if (not frames.is_complex() if onesided is None else onesided) else n
    spectrum = _transform(frames, n, bins, -1, n**-0.5 if normalized else 1.0).mT
    spectrum = spectrum if x.ndim == 2 else spectrum[0]
    return_complex = frames.is_complex() if return_complex is None else return_complex
    return spectrum if return_complex else torch.view_as_real(spectrum)


@_register(aten.stft.default)
def stft(x: Tensor, n: int, hop: Any = None, width: Any = None, window: Any = None, *options: Any) -> Tensor:
    return centred_stft(x, n, hop, width, window, False, "constant", *options)


@_register(aten.istft.default)
def istft(
    z: Tensor,
    n: int,
    hop: int | None = None,
    width: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: Size | None = None,
    return_complex: bool = False,
) -> Tensor:
    hop, window, spectra = hop or n // 4, _window(window, width or n, n), (z if z.ndim == 3 else z[None]).mT
    scale = n**-0.5 if normalized else 1 / n
    frames = _transform(spectra, n, n, 1, scale) if return_complex else _to_real(spectra, n, 1, scale)
    signals = _overlapped(frames * window, hop)
    envelope = _overlapped((window * window).expand(1, frames.shape[1], n), hop)
    start = n // 2 if center else 0
    kept = signals.shape[1] - 2 * start if length is None else least(length, signals.shape[1] - start)
    signals = _resized(_cut(signals, kept, start) / _cut(envelope, kept, start), kept if length is None else length)
    return signals if z.ndim == 3 else signals[0]
