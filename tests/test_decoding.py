"""Decoders on their own: deep TIFFs, pages, transparent video, views, and how a video's work is cut."""

import io
import struct

import av
import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

import patchweave
from patchweave.config.settings import SourceSettings
from patchweave.errors import SampleError
from patchweave.media import resize
from patchweave.media.canvas import Canvas, Scaling
from patchweave.media.items import decode, probe
from patchweave.plan.profile import plan_video
from patchweave.samples import Blob, Media
from patchweave.stores.source import PlannedItem
from support import GPT2, built, noise, noise_image, video

LIMITS = SourceSettings()
RAMP = np.tile(np.linspace(0, 1, 32), (16, 1))


def probed(data, kind="image", page=None):
    return probe(Media(kind, "a", (Blob("a", size=len(data), data=data, page=page),)), LIMITS)


def shown(data, kind="image", page=None):
    item = probed(data, kind, page)
    size = (item.facts.width, item.facts.height)
    return next(decode(item, (0,), [Canvas(Scaling(size, "bilinear"), (0, 0, *size))], LIMITS))[0].astype(int)


def saved(image, kind="png", **more):
    image.save(file := io.BytesIO(), kind, **more)
    return file.getvalue()


def tiff(values, **more):
    tifffile.imwrite(file := io.BytesIO(), values, **more)
    return file.getvalue()


@pytest.mark.parametrize("dtype", ["<f2", "<f4", ">f4", "<f8"])
@pytest.mark.parametrize(
    ("black", "white", "brightest"),
    [
        (0, 1, 255),
        (0, 1.02, 255),
        (0, 0.5, 128),
        (0, 4, 255),
        (0, 200, 200),
        (0, 300, 255),
        (-1, 1, 255),
        (0, 1e-3, 255),
    ],
)
def test_a_float_tiff_is_scaled_by_the_range_that_it_uses(dtype, black, white, brightest):
    values = (black + RAMP * (white - black)).astype(dtype)
    assert np.abs(shown(tiff(values))[..., 0] - RAMP * brightest).max() <= 1


def test_hot_pixels_and_missing_data_do_not_darken_a_float_tiff():
    values = np.tile(RAMP, (4, 4)).astype(np.float32)
    values[0, :4] = 5000, np.nan, np.inf, -3.4e38
    pixels = shown(tiff(values))[..., 0]
    assert pixels[0, :4].tolist() == [255, 0, 255, 0] and np.abs(pixels[1:] - values[1:] * 255).max() <= 1


@pytest.mark.parametrize("layout", ["interleaved", "planes", "compressed", "turned", "alpha"])
def test_colour_tiffs_in_floating_point(layout):
    expected = np.asarray(noise_image((24, 16))).astype(int)
    values, more = np.float32(expected / 255), {}
    if layout == "planes":
        values, more = np.moveaxis(values, 2, 0), {"planarconfig": "separate"}
    elif layout == "compressed":
        more = {"compression": "zlib", "tile": (16, 16)}
    elif layout == "turned":
        values, more = np.rot90(values), {"extratags": [(0x0112, "H", 1, 6)]}
    elif layout == "alpha":
        values, more = np.dstack([values, np.float32(np.indices((16, 24))[1] < 12)]), {"extrasamples": ["unassalpha"]}
        expected[:, 12:] = 255
    assert np.array_equal(shown(tiff(values, photometric="rgb", **more)), expected)


def odd_files():
    jpeg, bmp = saved(noise_image((48, 32)), "jpeg"), saved(noise_image((8, 8)), "bmp")
    frame, grey = jpeg.index(b"\xff\xc0"), tiff(np.uint8(RAMP * 255))
    uncompressed = struct.pack("<HHIH", 259, 3, 1, 1)
    colour = tiff(np.ones((32, 32, 3), np.float32), photometric="rgb")
    return {
        "five bands": (tiff(np.ones((8, 8, 5), np.float32), photometric="minisblack", planarconfig="contig"), True),
        "complex": (tiff(np.ones((8, 8), np.complex64)), True),
        "JPEG 2000 in TIFF": (grey.replace(uncompressed, struct.pack("<HHIH", 259, 3, 1, 34712)), True),
        "12-bit JPEG": (jpeg[: frame + 4] + b"\x0c" + jpeg[frame + 5 :], True),
        "PNG in BMP": (bmp[:30] + b"\5" + bmp[31:], True),
        "JPEG 2000": (saved(noise_image((8, 8)), "jpeg2000"), True),
        "cut float TIFF": (colour[: len(colour) // 2], False),
        "cut TIFF header": (colour[:20], False),
        "cut JPEG header": (jpeg[:60], False),
    }


@pytest.mark.parametrize("name", odd_files())
def test_an_intact_file_of_another_kind_is_unsupported_and_not_damaged(name):
    data, is_intact = odd_files()[name]
    with pytest.raises(SampleError) as raised:
        shown(data)
    assert raised.value.rejection.kind == ("unsupported" if is_intact else "damaged")
    assert ("support" in str(raised.value), "damaged" in str(raised.value)) == (is_intact, not is_intact)


def test_one_page_of_a_tiff():
    first, *rest = pages = [noise_image((20 + page, 10), page) for page in range(3)]
    data = saved(first, "tiff", save_all=True, append_images=rest)
    assert all(np.array_equal(shown(data, page=number), page) for number, page in enumerate(pages))
    with pytest.raises(SampleError, match="no page 4"):
        shown(data, page=3)


@pytest.mark.parametrize("codec", ["libvpx", "libvpx-vp9"])
def test_a_transparent_webm_is_over_white(codec, tmp_path):
    with av.open(tmp_path / "a.webm", "w") as container:
        options = {"auto-alt-ref": "0", "g": "8", "b": "500k"}
        stream = container.add_stream(codec, 10, width=64, height=64, pix_fmt="yuva420p", options=options)
        for index in range(30):  # a black picture that is shown from its left edge to a moving line
            pixels = np.zeros((64, 64, 4), np.uint8)
            pixels[:, : 2 + 2 * index, 3] = 255
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgba")))
        container.mux(stream.encode())
    frames = built(tmp_path / "a.webm", tmp_path / "out", store="patches", size=64)[0].media[0].pixels()
    assert (frames[:, 32, :, 0] < 128).sum(axis=1).tolist() == [2, 22, 42] and frames[:, :, -1].min() >= 250


SIDES = st.sampled_from([1, 2, 7, 50, 111, 170, 256, 400, 901])


@pytest.mark.parametrize("resizer", ["installed", "pillow"])
@settings(max_examples=40)
@given(width=SIDES, height=SIDES)
def test_tiles_and_padded_squares_are_within_a_level_of_resizing_step_by_step(resizer, width, height):
    """On white noise, where any other route through the sizes shows most."""
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8))
    fitted = tuple(max(1, side * 256 // max(image.size)) for side in image.size)
    tiled = tuple(-(-side // 64) * 64 for side in fitted)
    boxes = [(x, y, x + 64, y + 64) for y in range(0, tiled[1], 64) for x in range(0, tiled[0], 64)]
    canvases = [Canvas(Scaling(tiled, "lanczos", (fitted,)), box) for box in boxes]
    canvases.append(Canvas(Scaling((64, 64), "lanczos", (fitted, tiled)), (0, 0, 64, 64)))
    canvases.append(Canvas(Scaling((64, 64), "bicubic", square_fill=(122, 116, 104)), (0, 0, 64, 64)))
    whole, side = image.resize(fitted, 1).resize(tiled, 1), max(image.size)
    square = Image.new("RGB", (side, side), (122, 116, 104))
    square.paste(image, ((side - width) // 2, (side - height) // 2))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(resize, "simd", resize.simd if resizer == "installed" else None)
        (views,) = decode(probed(saved(image)), (0,), canvases, LIMITS)
    assert np.abs(np.stack(views[:-2]).astype(int) - np.stack([whole.crop(box) for box in boxes])).mean() < 1
    for view, expected in zip(views[-2:], (whole.resize((64, 64), 1), square.resize((64, 64), 3)), strict=True):
        assert np.abs(view.astype(int) - expected).mean() < 1


def test_a_tile_past_the_picture_is_filled():
    image = noise_image((40, 10))
    boxes = [(x, y, x + 20, y + 20) for y in (-25, -5, 15) for x in (0, 20)]
    (views,) = decode(probed(saved(image)), (0,), [Canvas(Scaling((40, 10), "bicubic"), box) for box in boxes], LIMITS)
    assert np.array_equal(
        np.vstack([np.hstack(views[row : row + 2]) for row in (0, 2, 4)]), ImageOps.expand(image, (0, 25))
    )


def test_a_sliver_is_refused_before_it_is_padded_to_a_huge_square():
    square = Canvas(Scaling((384, 384), "bicubic", square_fill=(1, 1, 1)), (0, 0, 384, 384))
    with pytest.raises(SampleError, match="too thin"):
        next(decode(probed(saved(Image.new("RGB", (2_000_000, 1)))), (0,), [square], LIMITS))


@pytest.mark.parametrize(
    ("model", "gop", "is_cut"), [("vit-b16", 45, True), ("qwen2-vl", 45, True), ("vit-b16", 999, False)]
)
def test_threads_never_share_a_group_of_pictures(model, gop, is_cut, tmp_path):
    frames = [Image.new("RGB", (640, 360))] * 300
    path = video(tmp_path / "a.mp4", 300, size=(640, 360), frames=frames, g=str(gop), preset="ultrafast")
    item, profile = probed(path.read_bytes(), "video"), patchweave.profile(model)
    plan = plan_video(profile, item.facts)
    stretches = PlannedItem(item, plan, profile.patching, LIMITS, 2).stretches()
    assert [step for stretch in stretches for step in stretch] == list(range(plan.steps))
    ends = (plan.frame_indices[s.start * profile.temporal : s.stop * profile.temporal] for s in stretches)
    groups = [{index // gop for index in indices} for indices in ends]
    assert sum(map(len, groups)) == len(set().union(*groups)) and (len(stretches) > 2) == is_cut


def test_a_still_images_patches_are_stored_once_and_repeated_on_load(tmp_path):
    dataset = built(
        noise(tmp_path / "a.png", (112, 84)), tmp_path / "out", model="qwen2-vl", store="patches", tokenizer=GPT2
    )
    (item,) = dataset[0].media
    assert len(item.payload.data) == 112 * 84 * 3 and item.tokens.shape == (48, 1176)
    assert np.array_equal(item.pixels()[0], noise_image((112, 84)))
    assert np.array_equal(*np.moveaxis(item.tokens.reshape(48, 3, 2, 196), 2, 0))
