"""Complex values inside a model, Fourier transforms and audio front ends."""

import pytest
import torch
from torch import fft
from torch.export import Dim

import torch2tfl
from support.converting import assert_converts, convert


def real(z):
    return torch.view_as_real(z.resolve_conj()) if z.is_complex() else z


def on_complex(*functions):
    return lambda *xs: [real(function(*map(torch.view_as_complex, xs))) for function in functions]


def written(z, w):
    out = torch.zeros(z.shape[0], 6, dtype=torch.complex64)
    out[:, 1:5] = z * w
    out[:, 0] = 2j
    out.imag[:, 2] += 1
    out.real.mul_(2)
    out *= 1 - 1j
    return out


COMPLEX = {
    "arithmetic": lambda z, w: (z * w - z / w + 2j) / (1 + 2j) + 3 / z - (1 - w) * z.real + w.imag / z,
    "functions": lambda z, w: z.exp() + w.log() + z.sqrt() + z**2 + w**0.3 + z**w + z.sgn() + (1j * z.real).exp(),
    "polar": lambda z, w: torch.polar(z.abs(), w.angle()) * torch.complex(z.imag, w.real).conj(),
    "products": lambda z, w: torch.einsum("ij,ik->jk", z, w) + z.mH @ w,
    "reductions": lambda z, w: z.sum(0) + w.mean(1).sum() + z.cumsum(1)[-1] + torch.linalg.vector_norm(z, dim=0),
    "views": lambda z, w: torch.stack([z, w], -1).flatten(1)[:, None, 1::2].transpose(0, 2).squeeze(1).flip(0),
    "joining": lambda z, w: torch.cat([*z.chunk(2, 1), w.real, torch.nn.functional.pad(w, (1, 2))], 1).roll(1, -1),
    "choices": lambda z, w: torch.where(z.real > 0, z, 0)[:, [2, 0]] + w.masked_fill(z != w, 1j)[:, :2],
    "casts": lambda z, w: z.real.to(torch.complex128) + w.cdouble() + torch.ones_like(z) + z.new_zeros(4),
    "writes": written,
}


@pytest.mark.parametrize("name", COMPLEX)
def test_complex(name):
    def pair(rows):
        return torch.randn(rows, 4, 2), torch.randn(rows, 4, 2)

    assert_converts(on_complex(COMPLEX[name]), *pair(3), dynamic=[{0: Dim.DYNAMIC}] * 2, also=[pair(1), pair(5)])


def test_complex_output_is_refused():
    with pytest.raises(torch2tfl.ConversionError, match="view_as_real"):
        convert(fft.rfft, torch.randn(8))


@pytest.mark.parametrize("norm", ["backward", "ortho", "forward"])
def test_family(norm):
    functions = [lambda z, f=f: f(z, 7, 1, norm) for f in (fft.fft, fft.ifft, fft.hfft, fft.irfft)]
    functions += [lambda z, f=f: f(z, (4, 9), (2, 0), norm) for f in (fft.fftn, fft.ifft2, fft.hfftn, fft.irfft2)]
    functions += [lambda z, f=f: f(z.real, norm=norm) for f in (fft.rfft, fft.ihfft2, fft.rfftn, fft.ifftn)]
    assert_converts(on_complex(*functions, fft.fftshift, fft.ifftshift), torch.randn(3, 5, 6, 2))


@pytest.mark.parametrize("n", [1, 514, 1009, 2048, 2 * 1013, 48000])
def test_long_transforms_need_no_square_table(n):
    def function(x):
        return real(fft.rfft(x)), fft.irfft(fft.rfft(x) * 1j, n), fft.rfft(x)[:, [0, n // 2 * (1 - n % 2)]].angle()

    assert_converts(function, torch.randn(2, n))
    assert len(convert(fft.irfft, torch.randn(2, n + 1))) < 3e6


def test_transform_of_a_dynamic_length():
    def function(x):
        return real(fft.fft(x, norm="ortho")), fft.irfft(fft.rfft(x, 2 * x.shape[1]) ** 2)

    also = [(torch.randn(2, n),) for n in (2, 7, 3001)]
    assert_converts(function, torch.randn(2, 12), dynamic=[{1: Dim.AUTO}], also=also)


def test_whisper_front_end():
    window, bank = torch.hann_window(400), torch.rand(80, 201)

    def function(wave):
        power = torch.stft(wave, 400, 160, window=window, return_complex=True)[..., :-1].abs() ** 2
        return (bank @ power).clamp(min=1e-10).log10()

    assert not {"GATHER", "WHILE"} & set(assert_converts(function, torch.randn(480_000)))


@pytest.mark.parametrize(
    ("n", "options"),
    [
        (512, {"hop_length": 160, "win_length": 400}),
        (2048, {"normalized": True}),
        (31, {"hop_length": 1, "onesided": False}),
    ],
)
def test_stft_at_any_length(n, options):
    window = torch.hann_window(options.get("win_length", n))
    assert_converts(
        lambda wave: real(torch.stft(wave, n, window=window, return_complex=True, **options)),
        torch.randn(2, 4 * n),
        dynamic=[{0: Dim.AUTO, 1: Dim.AUTO}],
        also=[(torch.randn(1, 2 * n + 1),), (torch.randn(3, 5 * n + 7),)],
    )


def test_istft_at_any_length():
    window = torch.hann_window(6)
    assert_converts(
        on_complex(lambda z: torch.istft(z, 8, 3, 6, window)),
        torch.randn(2, 5, 9, 2),
        dynamic=[{0: Dim.AUTO, 2: Dim.AUTO}],
        also=[(torch.randn(1, 5, 4, 2),), (torch.randn(3, 5, 30, 2),)],
    )


def test_round_trip_of_any_signal():
    window = torch.hann_window(512)

    def function(wave):
        spectrum = torch.stft(wave, 512, 160, window=window, return_complex=True)
        return torch.istft(spectrum * spectrum.abs().tanh(), 512, 160, window=window)

    others = [(torch.randn(1, 1025),), (torch.randn(3, 2567),)]
    assert_converts(function, torch.randn(2, 2048), dynamic=[{0: Dim.AUTO, 1: Dim.AUTO}], also=others)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_options():
    def function(wave):
        spectrum = torch.stft(wave, 16, 3, center=False, onesided=False, return_complex=True)
        return (
            real(torch.stft(wave, 16, 20, 10, center=False, return_complex=True, align_to_window=True)),
            real(torch.stft(wave * 1j, 16, pad_mode="constant")),
            real(torch.istft(spectrum, 16, 3, center=False, return_complex=True)),
            *(torch.istft(spectrum, 16, 3, length=length) for length in (50, 120)),
        )

    assert_converts(function, torch.randn(100))


def test_rotary_positions():
    turns = torch.polar(torch.ones(16, 4), torch.randn(16, 4))

    def function(x):
        pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
        return torch.view_as_real(pairs * turns[: x.shape[1]].view(1, -1, 1, 4)).flatten(3).type_as(x)

    also = [(torch.randn(1, length, 3, 8),) for length in (1, 16)]
    assert_converts(function, torch.randn(1, 5, 3, 8), dynamic=[{1: Dim("length", max=16)}], also=also)


def test_spectral_convolution_with_complex_weights():
    weight = torch.randn(3, 4, 2, 2, dtype=torch.complex64)

    def function(x):
        spectrum = torch.zeros(x.shape[0], 4, 8, 5, dtype=torch.complex64)
        spectrum[:, :, -2:, :2] = torch.einsum("bixy,ioxy->boxy", fft.rfft2(x)[:, :, -2:, :2], weight.conj())
        return fft.irfft2(spectrum, s=x.shape[-2:])

    assert_converts(function, torch.randn(2, 3, 8, 8))
