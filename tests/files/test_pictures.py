"""Pictures as people save them give the pixels that a viewer shows."""

import random
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from jmodels_cli import JModelsError
from jmodels_cli.files.pictures import Picture
from support import assert_refused, jmodels
from tiny_seeing import drawn, saved, write_seeing

CLEAN = drawn(48, 32)
GREY = CLEAN.convert("L")
FEW_COLOURS = CLEAN.quantize(64)


def pixels(source):
    return np.asarray(Picture.of(source).pixels()).astype(int)


def chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def png(width, height, depth=1, colour=0, rows=b""):
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colour, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


def deep(image):
    return np.asarray(image).astype(">u2") * 257


@pytest.mark.parametrize(
    ("source", "shown"),
    [
        (saved(CLEAN, "WEBP", lossless=True), CLEAN),
        (saved(CLEAN.convert("RGBA")), CLEAN),
        (saved(GREY), GREY),
        (saved(GREY.convert("LA")), GREY),
        (saved(GREY.convert("1")), GREY.convert("1")),
        (saved(FEW_COLOURS), FEW_COLOURS),
        (saved(FEW_COLOURS, "GIF", save_all=True, append_images=[GREY]), FEW_COLOURS),
        (saved(Image.fromarray(deep(GREY).astype("<u2"))), GREY),
        (
            png(48, 32, 16, 2, b"".join(b"\0" + r.astype(">u2").tobytes() for r in deep(CLEAN))),
            CLEAN,
        ),
        (saved(CLEAN) + b"a trailer", CLEAN),
    ],
    ids=lambda _: "",
)
def test_lossless_forms(source, shown):
    assert Picture(source).digest == Picture(shown.convert("RGB")).digest


@pytest.mark.parametrize("mode", ["RGB", "CMYK", "L"])
def test_jpeg(mode):
    data = saved(CLEAN.convert(mode), "JPEG", quality=100, subsampling=0, progressive=True)
    assert np.abs(pixels(data) - np.asarray(CLEAN.convert(mode).convert("RGB"))).max() <= 4


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP"])
def test_orientation(kind, orientation):
    exif, undoing = Image.Exif(), CLEAN.copy()
    undoing.getexif()[0x0112] = {6: 8, 8: 6}.get(orientation, orientation)
    exif[0x0112] = orientation
    options = {"exif": exif, "quality": 100, "subsampling": 0, "lossless": True}
    data = saved(ImageOps.exif_transpose(undoing), kind, **options)
    assert np.abs(pixels(data) - np.asarray(CLEAN)).max() <= 4


def test_transparency_is_white():
    black = Image.new("RGBA", (3, 1))
    black.putalpha(Image.frombytes("L", (3, 1), bytes([0, 128, 255])))
    for source in (
        black,
        saved(black),
        saved(black.convert("LA")),
        saved(black, "WEBP", lossless=True),
    ):
        assert pixels(source)[0, :, 1].tolist() == [255, 127, 0]
    assert black.mode == "RGBA"
    keyed = Image.frombytes("L", (2, 1), bytes([0, 9]))
    for image, kind in (keyed, "PNG"), (keyed.convert("P"), "GIF"), (keyed.convert("P"), "PNG"):
        assert pixels(saved(image, kind, transparency=0))[0, :, 1].tolist() == [255, 9]


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "GIF"])
def test_damage_gives_one_line_or_a_picture(kind):
    data, generator = saved(CLEAN, kind), random.Random(0)
    with pytest.raises(JModelsError, match="is damaged"):
        Picture(data[: len(data) // 2])
    for _ in range(150):
        damaged = bytearray(data)
        for _ in range(generator.randint(1, 3)):
            damaged[int(len(data) * generator.random() ** 4)] = generator.randrange(256)
        try:
            size = Picture(bytes(damaged)).size
        except JModelsError as error:
            assert str(error).startswith("the picture ") and "0x" not in str(error)
        else:
            assert min(size) > 0


def test_bad_files_get_one_line_in_little_memory(tmp_path):
    model = write_seeing(tmp_path, "qwen3")
    cases = {
        "12000 by 12000 pixels": png(12000, 12000),
        "over the limit of 120,000,000 pixels": png(60000, 60000),
        "is damaged": saved(CLEAN)[:200],
        "not a PNG, JPEG, WebP or GIF": b"%PDF-1.7",
    }
    for words, data in cases.items():
        (tmp_path / "p.png").write_bytes(data)
        done = jmodels(
            "run", model, "--image", tmp_path / "p.png", limits={"RLIMIT_DATA": 300 << 20}
        )
        assert_refused(done, "p.png", words)
