"""Decoding pictures of any mode, and fitting them to a file's input."""

from __future__ import annotations

import contextlib
import struct
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from torch2tfl.errors import ConversionError, one_line, require
from torch2tfl.tasks.samples import Sample, regular_file

if TYPE_CHECKING:
    from PIL.Image import Image as Picture

MOST_PIXELS = 120_000_000
RESAMPLING = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")  # by Pillow's numbers
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "AVIF", "PPM")  # Pillow hands some others to other programs
_TURNS = ("FLIP_LEFT_RIGHT", "ROTATE_180", "FLIP_TOP_BOTTOM", "TRANSPOSE", "ROTATE_270", "TRANSVERSE", "ROTATE_90")
_UPRIGHT = dict(enumerate(_TURNS, 2))  # by EXIF orientation


def read_picture(sample: Sample) -> Picture:
    """Upright and in RGB, with white behind what is transparent."""
    require("PIL", "pictures need Pillow", "'torch2tfl[pictures]'")
    from PIL import Image

    content, name = sample.content, one_line(sample.name)
    too_large = f"{name} is past the limit of {MOST_PIXELS // 10**6} megapixels"
    try:
        with warnings.catch_warnings(), contextlib.ExitStack() as stack:
            warnings.simplefilter("ignore")  # of its size, which is checked here, and of odd EXIF data
            if isinstance(content, Path):
                picture: Picture = stack.enter_context(Image.open(regular_file(content), formats=FORMATS))
            else:  # a caller's image may not have been decoded yet either
                picture = content if isinstance(content, Image.Image) else Image.fromarray(_as_pixels(content, name))
            if picture.width * picture.height > MOST_PIXELS:
                raise ConversionError(f"{too_large}: it is {picture.width} by {picture.height}")
            if not all(picture.size):
                raise ConversionError(f"{name} has no pixels")
            return _plain(picture)
    except Image.DecompressionBombError:
        raise ConversionError(too_large) from None
    except Image.UnidentifiedImageError:
        raise ConversionError(f"{name} is broken, or is none of {', '.join(FORMATS)}") from None
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError, TypeError, struct.error) as error:
        raise ConversionError(f"cannot read {name}: {getattr(error, 'strerror', None) or error}") from error


def are_pixels(content: Any) -> bool:
    """Whether it is an array of a grey, RGB or RGBA picture."""
    is_bytes = isinstance(content, np.ndarray) and content.dtype == np.uint8
    return is_bytes and content.ndim in (2, 3) and content.shape[2:] in ((), (3,), (4,))


def _as_pixels(content: Any, name: str) -> np.ndarray:
    if not are_pixels(content):
        raise ConversionError(f"{name} must be a path, a Pillow image, or a uint8 array of [height, width, 3]")
    return content


def _plain(picture: Picture) -> Picture:
    from PIL import ExifTags, Image

    picture.load()
    # Not `exif_transpose`, which also rewrites the other tags, and fails on odd ones.
    if turn := _UPRIGHT.get(picture.getexif().get(ExifTags.Base.Orientation, 1)):
        picture = picture.transpose(Image.Transpose[turn])
    is_deep = picture.mode.startswith("I;16") or (picture.mode == "I" and np.asarray(picture).max() > 255)
    if is_deep:  # `convert` would clip its 16 bits
        picture = Image.fromarray((np.asarray(picture) / 257).round().clip(0, 255).astype(np.uint8))
    elif picture.mode == "F" and np.asarray(picture).max() <= 1:
        picture = picture.point(lambda value: value * 255 + 0.5)
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB")


def pixels_of(picture: Picture, shape: tuple[int, int, int], crop: float | None, resample: str) -> np.ndarray:
    """float32 [1, height, width, channels], from 0 to 255.

    With `crop`, the picture keeps its proportions, and that share of its middle is taken. Otherwise it is stretched.
    """
    from PIL import Image

    height, width, channels = shape
    box = None
    if crop:
        scale = crop * min(picture.width / width, picture.height / height)
        left, top = (max(0, (whole - scale * part) / 2) for whole, part in zip(picture.size, (width, height)))  # noqa: B905
        box = (left, top, picture.width - left, picture.height - top)
    fitted = picture.resize((width, height), Image.Resampling[resample.upper()], box)
    return np.asarray(fitted.convert("L") if channels == 1 else fitted, np.float32).reshape(1, *shape)


def letterbox(size: tuple[int, int], frame: tuple[int, int]) -> tuple[int, int, int, int]:
    """Left, top, width and height of a picture that is fitted into the middle of a frame, in its own proportions."""
    scale = min(frame[0] / size[0], frame[1] / size[1])
    width, height = (max(1, round(side * scale)) for side in size)
    return (frame[0] - width) // 2, (frame[1] - height) // 2, width, height


def letterboxed(picture: Picture, shape: tuple[int, int, int]) -> np.ndarray:
    """As `pixels_of`, with the whole picture between bars of the grey that YOLO models are trained with."""
    left, top, width, height = letterbox(picture.size, (shape[1], shape[0]))
    pixels = np.full((1, *shape), 114, np.float32)
    pixels[:, top : top + height, left : left + width] = pixels_of(picture, (height, width, shape[2]), None, "bilinear")
    return pixels
