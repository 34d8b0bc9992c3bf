"""Pictures, folders and label files as people keep them."""

import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps

from support.pictures import LABELS, picture
from torch2tfl import ConversionError, Task
from torch2tfl.tasks import Sample, samples_in
from torch2tfl.tasks.labels import given_labels
from torch2tfl.tasks.pictures import read_picture
from torch2tfl.tasks.samples import PICTURES

COLOUR = Image.fromarray(picture())
GREY = COLOUR.convert("L")
PALETTE = COLOUR.quantize(256)
ROTATED = Image.Exif()
ROTATED[0x0112] = 6


def read(path):
    return np.array(read_picture(Sample(str(path), path))).astype(int)


@pytest.mark.parametrize(
    ("name", "stored", "options", "want"),
    [
        ("a.png", GREY, {}, GREY),
        ("a.png", Image.fromarray(np.array(GREY).astype(np.uint16) * 257), {}, GREY),
        ("a.tif", Image.fromarray(np.array(GREY).astype(np.int32)), {}, GREY),
        ("a.pgm", Image.fromarray(np.array(GREY).astype(np.uint16) * 257), {}, GREY),
        ("a.tif", Image.fromarray(np.array(GREY, np.float32) / 255), {}, GREY),
        ("a.png", GREY.convert("LA"), {}, GREY),
        ("a.gif", PALETTE, {}, PALETTE),
        ("a.png", COLOUR.convert("RGBA"), {}, COLOUR),
        ("a.png", Image.new("RGBA", COLOUR.size), {}, Image.new("RGB", COLOUR.size, "white")),
        ("a.tif", COLOUR.convert("CMYK"), {}, COLOUR),
        ("a.webp", COLOUR, {"lossless": True}, COLOUR),
        ("a.jpg", COLOUR.rotate(90, expand=True), {"exif": ROTATED, "quality": 100, "subsampling": 0}, COLOUR),
        ("named-wrongly.jpg", COLOUR, {"format": "PNG"}, COLOUR),
    ],
)
def test_any_mode_gives_what_a_clean_picture_gives(tmp_path, name, stored, options, want):
    stored.save(tmp_path / name, **options)
    assert np.abs(read(tmp_path / name) - np.array(want.convert("RGB"))).max() <= 4


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
def test_every_orientation(tmp_path, suffix):
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[0x0112] = orientation
        COLOUR.save(path := tmp_path / f"a.{suffix}", exif=exif)
        with Image.open(path) as stored:
            assert np.array_equal(read(path), ImageOps.exif_transpose(stored))


def test_a_broken_picture_is_named(tmp_path):
    Image.fromarray(picture(0, 200, 200)).save(path := tmp_path / "cat.jpg")
    for content in (path.read_bytes()[:1500], b"", b"<html>"):
        path.write_bytes(content)
        with pytest.raises(ConversionError, match=r"cat\.jpg"):
            read(path)


def test_a_callers_picture_is_checked_too(tmp_path):
    Image.fromarray(picture(0, 200, 200)).save(path := tmp_path / "cat.jpg")
    path.write_bytes(path.read_bytes()[:1500])
    with Image.open(path) as undecoded:
        reasons = {"truncated": undecoded, "no pixels": Image.new("RGB", (0, 4)), "no such": Path("x" * 999)}
        for reason, content in reasons.items():
            with pytest.raises(ConversionError, match=reason):
                read_picture(Sample("the picture", content))


@pytest.mark.parametrize("side", [11_000, 60_000])
def test_a_huge_picture_is_refused_by_its_header(tmp_path, side):
    COLOUR.save(path := tmp_path / "map.png")
    content = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
    path.write_bytes(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])
    with pytest.raises(ConversionError, match=r"map\.png is past the limit of 120 megapixels"):
        read(path)


def test_a_folder(tmp_path):
    for name in ("b.PNG", "more/a.Jpeg", "notes.txt", ".DS_Store", "more/._a.Jpeg", ".cache/c.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "more" / "up").symlink_to(tmp_path)
    samples, (notice,) = samples_in(tmp_path, PICTURES)
    assert [one.content.relative_to(tmp_path) for one in samples] == [Path("b.PNG"), Path("more/a.Jpeg")]
    assert notice.startswith("Skipped 4 other files") and notice.endswith("notes.txt")
    (tmp_path / "empty").mkdir()
    with pytest.raises(ConversionError, match="holds no picture"):
        samples_in(tmp_path / "empty", PICTURES)


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r", " \t\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_label_files(tmp_path, end, encoding):
    for tail in ("", end, end * 3):
        (path := tmp_path / "labels.txt").write_bytes((end.join(LABELS) + tail).encode(encoding))
        assert given_labels(Task("auto", labels=path)) == LABELS


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_another_encoding_is_refused(tmp_path, encoding):
    (path := tmp_path / "labels.txt").write_bytes("\n".join(LABELS).encode(encoding))
    with pytest.raises(ConversionError, match="Save it as UTF-8"):
        given_labels(Task("auto", labels=path))
