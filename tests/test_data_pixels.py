"""Decoding, scaling and cropping single files."""

import struct
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from fbua_jax.data import read
from fbua_jax.errors import InputError

GREY = np.random.default_rng(0).integers(0, 256, (8, 8), np.uint8)
DEEP = np.random.default_rng(0).integers(0, 65536, (8, 8), np.uint16)
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=100)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "a").mkdir()
    return tmp_path / "a"


def only_chip(folder, **options):
    (image,) = read(folder.parent, crop=8, **options).split("all").images
    assert image.dtype == np.float32
    return image[..., 0]


def png(width, height, depth, colour_type, rows):
    chunks = [
        b"IHDR" + struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0),
        b"IDAT" + zlib.compress(rows),
        b"IEND",
    ]
    framed = [struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks]
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def phoenix(magnitudes, target="t72_tank", serial="132", depression=17, native=b""):
    rows, columns = magnitudes.shape
    header = (
        f"\n[PhoenixHeaderVer01.04]\nPhoenixHeaderLength= #####\nBlank= \n"
        f"native_header_length= {len(native)}\nNumberOfColumns= {columns}\nNumberOfRows= {rows}\n"
        f"TargetType= {target}\nTargetSerNum= {serial}\nDesiredDepression= {depression}\n"
        "[EndofPhoenixHeader]\n"
    )
    values = [*magnitudes.ravel(), *[3.14] * magnitudes.size]
    header = header.replace("#####", f"{len(header):05}")
    return header.encode() + native + struct.pack(f">{len(values)}f", *values)


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        *[(name, "L") for name in ("x.png", "x.TIF", "x.tiff", "x.bmp", "x.pgm")],
        *[("x.png", mode) for mode in ("RGB", "RGBA", "LA", "P")],
    ],
)
def test_lossless_grey_is_exact(folder, name, mode):
    Image.fromarray(GREY).convert(mode).save(folder / name)
    np.testing.assert_allclose(only_chip(folder) * 255, GREY, atol=1e-4)
    assert read(folder.parent, crop=8).notes == ()


@pytest.mark.parametrize("mode", ["L", "RGB"])
def test_jpeg(folder, mode):
    Image.fromarray(GREY).convert(mode).save(folder / "x.JPG", quality=100)
    np.testing.assert_allclose(only_chip(folder) * 255, GREY, atol=2.1)


def test_colour_and_an_idle_scale_are_reported(folder):
    Image.new("RGB", (8, 8), (200, 0, 0)).save(folder / "x.png")
    np.testing.assert_allclose(only_chip(folder, channels=1) * 255, 0.299 * 200, atol=0.5)
    Image.fromarray(GREY).save(folder / "y.png")
    scale, colour = read(folder.parent, crop=8, scale=2, channels=1).notes
    assert "1 of 2 chips are in colour" in colour
    assert "--scale does not apply" in scale


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("x.png", "<u2"), ("x.tif", "<u2"), ("x.tif", ">u2"), ("x.tif", "i4"), ("x.pgm", "<u2")],
)
def test_sixteen_bits_are_all_kept(folder, name, dtype):
    Image.fromarray(DEEP.astype(dtype)).save(folder / name)
    np.testing.assert_array_equal(np.rint(only_chip(folder) * 65535), DEEP)
    np.testing.assert_allclose(only_chip(folder, scale=4e4), np.minimum(DEEP / 4e4, 1), rtol=1e-6)


def test_sixteen_bit_colour_is_not_cut_to_eight(folder):
    (folder / "x.png").write_bytes(png(8, 8, 16, 2, (b"\0" + b"\0\1\0\2\1\3" * 8) * 8))
    images = read(folder.parent, crop=8).split("all").images
    np.testing.assert_allclose(images * 65535, np.tile([1, 2, 259], (1, 8, 8, 1)), rtol=1e-6)


def test_floats_above_one_need_a_scale(folder):
    values = GREY / np.float32(255)
    Image.fromarray(values).save(folder / "x.tif")
    np.testing.assert_array_equal(only_chip(folder), values)
    Image.fromarray(4 * values).save(folder / "x.tif")
    with pytest.raises(InputError, match=r"x\.tif.*--scale"):
        only_chip(folder)
    np.testing.assert_array_equal(only_chip(folder, scale=4), values)
    assert "saturate" in read(folder.parent, crop=8, scale=2).notes[0]


@pytest.mark.parametrize("scale", [None, 5])
@pytest.mark.parametrize("value", [np.nan, np.inf, -20])
def test_impossible_magnitudes_are_refused_at_any_scale(folder, value, scale):
    Image.fromarray(np.where(GREY > 99, value, 0.5).astype(np.float32)).save(folder / "x.tif")
    with pytest.raises(InputError, match=r"x\.tif.*finite and not negative"):
        only_chip(folder, scale=scale)


@pytest.mark.parametrize("options", [{"scale": 0}, {"scale": np.nan}, {"crop": 0}, {"margin": -1}])
def test_impossible_options_are_refused(tmp_path, options):
    with pytest.raises(InputError, match=next(iter(options))):
        read(tmp_path, **options)


@pytest.mark.parametrize(("name", "tolerance"), [("x.png", 0), ("x.tif", 0), ("x.jpg", 2)])
def test_exif_rotation_is_applied_once(folder, name, tolerance):
    exif = Image.Exif()
    exif[0x0112] = 6  # shown after a quarter turn clockwise
    Image.fromarray(GREY).save(folder / name, exif=exif, quality=100)
    upright = np.rot90(GREY, -1)
    np.testing.assert_allclose(only_chip(folder) * 255, upright, atol=tolerance + 0.01)


@pytest.mark.parametrize("share", [0, 0.1, 0.8])
@pytest.mark.parametrize("name", ["x.jpg", "x.png", "x.tif", "x.015"])
def test_truncated_files_are_named(folder, name, share):
    values = np.random.default_rng(0).integers(0, 256, (40, 40), np.uint8)
    file = folder / name
    if name == "x.015":
        file.write_bytes(phoenix(values))
    else:
        Image.fromarray(values).save(file)
    file.write_bytes(file.read_bytes()[: int(share * file.stat().st_size)])
    with pytest.raises(InputError, match=f"Cannot read .*{name}"):
        only_chip(folder)


@pytest.mark.parametrize("side", [9_000, 12_000, 32_000])
def test_huge_images_are_refused_before_decoding(folder, side):
    # The file holds no pixels, so decoding it would give another message.
    (folder / "x.png").write_bytes(png(side, side, 8, 0, b""))
    with pytest.raises(InputError, match=r"x\.png has over 67,108,864 pixels"):
        only_chip(folder)


def test_a_chip_smaller_than_the_crop_is_named(folder):
    Image.new("L", (9, 7)).save(folder / "x.png")
    with pytest.raises(InputError, match=r"x\.png is 7 × 9 px.*--crop 7"):
        only_chip(folder, margin=4)


@seeded
@given(st.integers(2, 7), st.integers(0, 7), st.integers(0, 7), st.integers(0, 5))
def test_margin_surrounds_the_same_crop(tmp_path_factory, crop, taller, wider, margin):
    root = tmp_path_factory.mktemp("chips")
    (root / "a").mkdir()
    values = np.arange((crop + taller) * (crop + wider), dtype=np.uint8).reshape(crop + taller, -1)
    Image.fromarray(values).save(root / "a/x.png")

    def positions(spare):
        last = crop + spare - 1
        straight = np.arange(-margin, crop + margin) + spare // 2
        return last - abs(straight % (2 * last) - last)  # a triangle wave is a reflection

    padded = read(root, crop=crop, margin=margin).split("all")
    expected = values[np.ix_(positions(taller), positions(wider))]
    np.testing.assert_array_equal(np.rint(padded.images[0, ..., 0] * 255), expected)
    assert padded.cropped(crop) == read(root, crop=crop).split("all")


def test_phoenix_headers_give_class_split_and_serial(tmp_path):
    values = np.arange(80).reshape(8, 10) / 128
    headers = [
        {"native": b"skipped"},
        {"depression": 15},
        {"depression": 30},
        {"serial": "812"},
        {"target": "zsu23-4_gun", "serial": "d08"},
        {"target": "slicy"},
    ]
    for i, header in enumerate(headers):
        (tmp_path / f"HB{i}.015").write_bytes(phoenix(values, **header))
    Image.fromarray(GREY).save(tmp_path / "HB0.JPG")
    dataset = read(tmp_path, crop=8, scale=1)
    assert dataset.classes == ("T72", "ZSU_23_4")
    assert dataset.split("train").ids == ("HB0.015", "HB4.015")
    assert dataset.split("test").ids == ("HB1.015",)
    np.testing.assert_array_equal(dataset.split("train").images[0, ..., 0], values[:, 1:9])
    for left_out in ("HB0.JPG", "30_DEG", "T72 SN_812", "SLICY"):
        assert left_out in " ".join(dataset.notes)


def test_phoenix_default_scale_ignores_gain(tmp_path):
    speckle = np.random.default_rng(0).rayleigh(size=(64, 64))
    speckle[30, 30] = 40
    for i, gain in enumerate([1, 16, 0]):
        (tmp_path / f"HB{i}.000").write_bytes(phoenix(gain * speckle))
    plain, louder, blank = read(tmp_path, crop=64).split("train").images
    np.testing.assert_array_equal(plain, louder)
    assert 0.2 < plain.mean() < 0.6  # with white at the peak it would be 0.03
    assert not blank.any()


@seeded
@given(
    st.integers(0, 300), st.integers(0, 12), st.binary(max_size=6) | st.from_regex(rb"\A-?\d+\Z")
)
def test_damaged_phoenix_files_are_read_or_refused(tmp_path_factory, start, length, patch):
    root = tmp_path_factory.mktemp("raw")
    content = bytearray(phoenix(GREY / 100))
    content[start : start + length] = patch
    (root / "HB.015").write_bytes(content)
    try:
        (chips,) = read(root, crop=8).splits.values()
    except InputError as error:
        assert "HB.015" in str(error)
    else:
        assert chips.images.shape == (1, 8, 8, 1)
