"""Decoding, scaling and cropping single files."""

import struct
import zlib

import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from fbua_jax.data import fitted, read
from fbua_jax.errors import InputError
from fbua_jax.settings import Preprocessing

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


def only_image(folder, **options):
    (image,) = read(folder.parent, **{"crop": 8} | options).split("all").images
    return image


@pytest.mark.parametrize("filter", ["bilinear", "bicubic", "lanczos", "nearest", "box"])
def test_resizing_gives_pillows_levels(folder, filter):
    rng, expected = np.random.default_rng(0), []
    for i, shape in enumerate([(20, 9, 3), (4, 5), (6, 11, 3)]):
        picture = Image.fromarray(rng.integers(256, size=shape, dtype=np.uint8))
        picture.save(folder / f"{i}.png")
        expected.append(picture.convert("RGB").resize((11, 6), Image.Resampling[filter.upper()]))
    chips = read(folder.parent, resize=(6, 11), filter=filter, margin=2).split("all")
    expected = np.pad(np.array(expected), [(0, 0), (2, 2), (2, 2), (0, 0)], mode="reflect")
    np.testing.assert_array_equal(chips.images, expected / np.float32(255))


def test_deep_images_are_resized_without_rounding(folder):
    Image.fromarray(DEEP).save(folder / "x.png")
    means = DEEP.reshape(4, 2, 4, 2).mean((1, 3)) / 65535
    np.testing.assert_allclose(
        only_image(folder, crop=None, resize=4, filter="box")[..., 0], means, 1e-6
    )
    assert only_image(folder, crop=None, resize=30, filter="lanczos").max() == 1


def test_padding_centres_on_black(folder):
    Image.fromarray(GREY).save(folder / "x.png")
    padded = only_image(folder, crop=None, pad=(11, 8))[..., 0]
    np.testing.assert_array_equal(padded, np.pad(GREY, [(1, 2), (0, 0)]) / np.float32(255))
    with pytest.raises(
        InputError, match=r"x\.png.*too large to pad to 9 × 7.*--resize 9 7.*--pad 8"
    ):
        only_image(folder, crop=None, pad=(9, 7))


@pytest.mark.parametrize(
    "fit", [{"crop": (3, 8)}, {"crop": 4}, {"resize": (5, 12)}, {"resize": 8}, {"pad": 9}]
)
@pytest.mark.parametrize("channels", [1, 3])
def test_chips_in_memory_are_fitted_as_files_are(folder, fit, channels):
    Image.fromarray(np.dstack([GREY, GREY.T, GREY[::-1]])).save(folder / "x.png")
    whole = read(folder.parent, crop=8).split("all")
    expected = read(folder.parent, **fit, channels=channels, margin=1).split("all")
    assert fitted(whole, Preprocessing(**fit, channels=channels), 1) == expected


def test_one_message_gives_the_range_of_sizes(folder):
    for i, side in enumerate([200, 66, 50, 32]):
        Image.new("L", (side, side)).save(folder / f"{i}.png")
    with pytest.raises(
        InputError, match=r"1\.png.*3 of 4.*32 to 200.*--resize 88.*--pad 200.*--crop 32"
    ):
        read(folder.parent)


def test_one_colour_image_makes_all_colour_but_a_tinted_jpeg_does_not(folder):
    Image.new("RGB", (8, 8), (100, 103, 100)).save(folder / "0.jpg", quality=100)
    Image.fromarray(GREY).save(folder / "1.png")
    assert read(folder.parent, crop=8).split("all").images.shape == (2, 8, 8, 1)
    Image.new("RGBA", (8, 8), (51, 0, 255, 9)).save(folder / "2.png")
    images = read(folder.parent, crop=8).split("all").images
    np.testing.assert_allclose(images[1] * 255, np.dstack([GREY] * 3), atol=1e-4)
    np.testing.assert_allclose(images[2, 0, 0], [0.2, 0, 1])


@pytest.mark.parametrize(
    ("dtype", "white"), [("u1", 255), ("u2", 65535), ("f4", 1), ("f8", 1), ("c8", 1j)]
)
@pytest.mark.parametrize(
    ("first", "options"),
    [
        (False, {"planarconfig": "contig"}),
        (False, {"planarconfig": "contig", "extrasamples": ["unassalpha"], "compression": "zstd"}),
        (True, {"planarconfig": "separate"}),
        (False, {}),
        (True, {}),
    ],
)
def test_both_bands_of_a_tiff_are_read(folder, dtype, white, first, options):
    bands = np.dstack([GREY, GREY.T]) / 255
    stored = (bands * white + 0.5 * (dtype[0] == "u")).astype(dtype)
    tifffile.imwrite(folder / "x.tif", np.moveaxis(stored, 2, 0) if first else stored, **options)
    np.testing.assert_allclose(only_image(folder), bands, atol=1e-6)


@pytest.mark.parametrize("mode", ["LA", "RGBA"])
def test_a_tiffs_alpha_is_dropped_unless_it_holds_a_picture(folder, mode):
    picture = Image.fromarray(GREY).convert(mode)
    picture.putalpha(Image.fromarray(np.uint8(200) * (GREY > 50)))
    picture.save(folder / "x.tif")
    np.testing.assert_array_equal(only_image(folder), GREY[..., None] / np.float32(255))
    picture.putalpha(Image.fromarray(GREY.T))
    picture.save(folder / "x.tif")
    with pytest.raises(InputError, match=f"has {len(mode)} channels"):
        only_image(folder, channels=1)


def test_bands_that_do_not_match_are_refused(folder):
    tifffile.imwrite(folder / "x.tif", np.dstack([GREY, GREY.T]), planarconfig="contig")
    for channels in 1, 3:
        with pytest.raises(InputError, match=rf"x\.tif has 2 channels.*must have {channels}"):
            only_image(folder, channels=channels)
    Image.fromarray(GREY).save(folder / "y.png")
    with pytest.raises(InputError, match=r"y\.png has 1 channel, but .*x\.tif has 2"):
        only_image(folder)


@pytest.mark.parametrize("values", [GREY, DEEP])
def test_white_as_zero_is_inverted(folder, values):
    tifffile.imwrite(folder / "x.tif", values, photometric="miniswhite")
    np.testing.assert_allclose(
        only_chip(folder), 1 - values / np.iinfo(values.dtype).max, atol=1e-6
    )


def test_a_twelve_bit_pgm_keeps_its_units(folder):
    values = DEEP >> 4
    (folder / "x.pgm").write_bytes(b"P5 8 8 4095\n" + values.astype(">u2").tobytes())
    for scale in None, 4095, 5000:
        np.testing.assert_allclose(only_chip(folder, scale=scale), values / (scale or 4095), 1e-6)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_tiff_orientations_agree_with_pillows(folder, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    for name in "x.png", "x.tif":
        Image.fromarray(GREY[:5]).save(folder / name, exif=exif)
    np.testing.assert_array_equal(*read(folder.parent, pad=8).split("all").images)


def test_further_pages_are_noted(folder):
    pages = [Image.fromarray(GREY), Image.new("L", (8, 8))]
    pages[0].save(folder / "x.tif", save_all=True, append_images=pages[1:])
    np.testing.assert_allclose(only_chip(folder) * 255, GREY, atol=1e-4)
    assert "several pages" in read(folder.parent, crop=8).notes[0]
