import io
import json
import shutil
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

import patchweave
from patchweave.media import resize
from patchweave.media.image import decode
from support import (
    CASES,
    QUADRANTS,
    built,
    by_id,
    noise,
    noise_image,
    numbered_frame,
    numbers_of,
    quadrant_image,
    quadrants_of,
    write_lines,
)

ANSWERS = json.loads((CASES / "awkward.json").read_text())
FORMATS = ("jpg", "png", "webp", "tiff", "avif")
UNDO = {1: None, 2: 0, 3: 3, 4: 1, 5: 5, 6: 2, 7: 6, 8: 4}  # Image.Transpose values that an orientation reverses


def png(width, depth, colour_type, row, key=b""):
    def chunk(name, data):
        return struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, 1, depth, colour_type, 0, 0, 0))
    body = (chunk(b"tRNS", key) if key else b"") + chunk(b"IDAT", zlib.compress(b"\0" + row)) + chunk(b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + header + body


# The left half is the transparent colour, and the right half a grey of 85.
KEYED = {
    "key2.png": png(4, 2, 0, bytes([0b10100101]), b"\0\2"),
    "key4.png": png(4, 4, 0, b"\x33\x55", b"\0\3"),
    "key8.png": png(4, 8, 0, bytes([9, 9, 85, 85]), b"\0\x09"),
    "key16.png": png(4, 16, 0, b"\x12\x34" * 2 + b"\x55\x55" * 2, b"\x12\x34"),
    "key-rgb8.png": png(4, 8, 2, b"\1\2\3" * 2 + b"\x55" * 6, b"\0\1\0\2\0\3"),
    "key-rgb16.png": png(4, 16, 2, b"\x12\x34" * 6 + b"\x55" * 12, b"\x12\x34" * 3),
    "grey-alpha.png": png(4, 8, 4, b"\0\0" * 2 + b"\x55\xff" * 2),
    "grey-alpha16.png": png(4, 16, 4, b"\0" * 8 + b"\x55\x55\xff\xff" * 2),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    for name in (name for name in ANSWERS if ANSWERS[name]["kind"] != "video"):
        shutil.copy(CASES / "awkward" / name, folder)
    for orientation, method in UNDO.items():
        exif = Image.Exif()
        exif[0x0112] = orientation
        stored = quadrant_image() if method is None else quadrant_image().transpose(method)
        for suffix in FORMATS:
            stored.save(
                folder / f"turned{orientation}.{suffix}",
                exif=exif.tobytes(),
                **{} if suffix == "tiff" else {"quality": 95},
            )
    for name, data in KEYED.items():
        (folder / name).write_bytes(data)
    quadrant_image().save(folder / "same-bitmap.BMP")
    quadrant_image().convert("CMYK").save(folder / "same-cmyk.Tif")
    quadrant_image().convert("LAB").save(folder / "same-lab.tif")
    quadrant_image().save(folder / "same-faulty-icc.jpg", icc_profile=b"not a profile" * 20, quality=95)
    quadrant_image().save(folder / "same-rgb-coded.jpg", keep_rgb=True, quality=95)
    quadrant_image((2001, 1503)).convert("CMYK").save(folder / "same-large-cmyk.jpg", quality=95)
    import simplejpeg

    (folder / "same-ycck.jpg").write_bytes(
        simplejpeg.encode_jpeg(255 - np.asarray(quadrant_image().convert("CMYK")), 95, "CMYK")
    )
    plain = (CASES / "awkward/plain.jpg").read_bytes()
    (folder / "same-padded.jpg").write_bytes(plain[:-2] + b"\0" * 50 + plain[-2:] + b"trailer")
    (folder / "same-\udce9-latin1-name.jpg").write_bytes(plain)
    for suffix in ("jpg", "png", "webp", "gif", "bmp", "tiff", "avif"):
        whole = noise(folder / f"cut.{suffix}", (300, 200)).read_bytes()
        (folder / f"cut.{suffix}").write_bytes(whole[: len(whole) // 2])
    (folder / "cut-then-ended.jpg").write_bytes((folder / "cut.jpg").read_bytes() + b"\xff\xd9")
    (folder / "postscript.jpg").write_bytes(b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n")
    return folder


@pytest.fixture(scope="module")
def dataset(folder, tmp_path_factory):
    return built(folder, tmp_path_factory.mktemp("patches"), store="patches")


@pytest.fixture(scope="module")
def encoded(folder, tmp_path_factory):
    return built(folder, tmp_path_factory.mktemp("encoded"), store="encoded")


def test_pillows_resize_gives_the_same_pictures_where_the_quicker_one_has_no_wheel(dataset, encoded, monkeypatch):
    monkeypatch.setattr(resize, "simd", None)
    for sample in encoded:
        assert np.abs(sample.media[0].pixels().astype(int) - dataset[sample.id].media[0].pixels()).max() <= 2, sample.id


def test_encoded_gives_exactly_the_pixels_of_patches(dataset, encoded):
    assert by_id(encoded.budget()).keys() == by_id(dataset.budget()).keys() and len(encoded) == len(dataset)
    for sample in encoded:
        assert np.array_equal(sample.media[0].pixels(), dataset[sample.id].media[0].pixels()), sample.id


def test_a_bug_of_ours_is_not_taken_for_a_damaged_image(encoded, monkeypatch):
    monkeypatch.setattr(decode, "load_opaque", lambda image: {}["bug"])
    with pytest.raises(KeyError):
        encoded["cmyk.jpg"].media[0].pixels()


def test_loading_encoded_pictures_needs_no_video_decoder(encoded):
    code = "import sys, patchweave; [s.media[0].pixels() for s in patchweave.open(sys.argv[1])]; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code, encoded.root], text=True).split()
    assert {"PIL", "av", "onnxruntime", "ray", "torch"}.intersection(modules) == {"PIL"}


@pytest.mark.parametrize("name", [name for name, answer in ANSWERS.items() if answer["kind"] == "image"])
def test_awkward_images(dataset, name):
    answer, (item,) = ANSWERS[name], dataset[name].media
    assert (item.width, item.height) == (answer["width"], answer["height"])
    assert np.abs(quadrants_of(item.pixels()[0]) - answer["quadrants"]).max() <= answer["tolerance"]


def test_every_orientation_and_encoding_gives_the_same_picture(dataset):
    samples = [sample for sample in dataset if sample.id.startswith(("turned", "same-"))]
    assert len(samples) == 8 * len(FORMATS) + 9
    for sample in samples:
        (item,) = sample.media
        assert item.width > item.height and np.abs(quadrants_of(item.pixels()[0]) - QUADRANTS).max() <= 8, sample.id


@pytest.mark.parametrize("name", KEYED)
def test_every_kind_of_transparency_is_over_white(dataset, name):
    assert dataset[name].media[0].pixels()[0, 0, [0, -1]].tolist() == [[255] * 3, [85] * 3]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("empty.jpg", "empty"),
        ("html.jpg", "HTML"),
        ("truncated.jpg", "truncated"),
        ("no_moov.mp4", "moov"),
        ("truncated_faststart.mp4", "truncated"),
        ("audio_only.mp4", "no video stream"),
        ("postscript.jpg", "PostScript"),
        *(
            (f"cut{end}", "truncated")
            for end in (".jpg", ".png", ".webp", ".gif", ".bmp", ".tiff", ".avif", "-then-ended.jpg")
        ),
    ],
)
def test_bad_files_are_rejected_with_their_cause(dataset, name, cause):
    row = by_id(dataset.budget())[name]
    assert row["status"] == "rejected" and cause in row["reason"].removeprefix(name)
    is_intact = name in ("html.jpg", "audio_only.mp4", "postscript.jpg")
    assert name == "empty.jpg" or row["reason_kind"] == ("unsupported" if is_intact else "damaged")


@pytest.mark.parametrize("kind", ["RGB", "opaque", "one clear pixel", "translucent", "no end marker"])
def test_pngs_have_exactly_the_pixels_that_pillow_shows(kind, tmp_path):
    values = np.random.default_rng(0).integers(0, 256, (32, 32, 4), np.uint8)
    if kind != "translucent":
        values[..., 3] = 255
        values[20, 7, 3] = 0 if kind == "one clear pixel" else 255
    image, path = Image.fromarray(values), tmp_path / "a.png"
    (image.convert("RGB") if kind == "RGB" else image).save(path)
    if kind == "no end marker":
        path.write_bytes(path.read_bytes()[:-12])
    expected = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    pixels = built(path, tmp_path / "out", store="patches", size=32)[0].media[0].pixels()[0]
    assert np.array_equal(pixels, expected)


def segment(marker, data):
    return bytes([0xFF, marker]) + struct.pack(">H", len(data) + 2) + data


def jpeg_bytes(image, **settings):
    file = io.BytesIO()
    image.save(file, "JPEG", **settings)
    return file.getvalue()


def test_a_jpegs_size_and_turn_are_found_wherever_its_header_has_them(tmp_path):
    plain, exif = jpeg_bytes(noise_image((48, 32))), Image.Exif()
    exif[0x0112] = 6
    scan, turn = plain.index(b"\xff\xda"), segment(0xE1, exif.tobytes())
    thumbnail = segment(0xED, b"Photoshop 3.0\0" + jpeg_bytes(noise_image((8, 8))) + bytes(2000))
    cases = {
        "plain.jpg": plain,
        "progressive.jpg": jpeg_bytes(noise_image((48, 32)), progressive=True),
        "thumbnail-first.jpg": plain[:2] + thumbnail + plain[2:],
        "long-comment.jpg": plain[:scan] + segment(0xFE, bytes(2000)) + plain[scan:],
    }
    for length in (0, *range(400, 420), 2000):  # EXIF on either side of the first kilobyte's end
        cases[f"turned-{length}.jpg"] = plain[:scan] + segment(0xFE, bytes(length)) + turn + plain[scan:]
    for name, data in cases.items():
        (tmp_path / name).write_bytes(data)
    dataset = built(tmp_path, tmp_path / "out", store="patches")
    assert {sample.id: (sample.media[0].width, sample.media[0].height) for sample in dataset} == {
        name: ImageOps.exif_transpose(Image.open(tmp_path / name)).size for name in cases
    }


def test_count_refuses_the_jpeg_headers_that_build_cannot_decode(tmp_path):
    plain = jpeg_bytes(noise_image((48, 32)))
    frame = plain.index(b"\xff\xc0")
    (tmp_path / "twelve-bits.jpg").write_bytes(plain[: frame + 4] + b"\x0c" + plain[frame + 5 :])
    (tmp_path / "no-height.jpg").write_bytes(plain[: frame + 5] + b"\0\0" + plain[frame + 7 :])
    (tmp_path / "huge.jpg").write_bytes(plain[: frame + 5] + b"\xea\x60" * 2 + plain[frame + 9 :])
    assert patchweave.count(tmp_path)["status"].to_pylist() == ["rejected"] * 3


def test_cropping_a_turned_image_takes_the_same_pixels_as_turning_it_first(tmp_path):
    (tmp_path / "in").mkdir()
    for orientation in UNDO:
        exif = Image.Exif()
        exif[0x0112] = orientation
        noise_image((431, 340)).save(tmp_path / f"in/{orientation}.png", exif=exif)
        ImageOps.exif_transpose(Image.open(tmp_path / f"in/{orientation}.png")).save(
            tmp_path / f"in/{orientation}-upright.png"
        )
    dataset = built(
        tmp_path / "in", tmp_path / "out", model="llava-1.5", store="patches", tokenizer="openai-community/gpt2"
    )
    for orientation in UNDO:
        turned, upright = (dataset[f"{orientation}{end}.png"].media[0].pixels() for end in ("", "-upright"))
        assert np.abs(turned.astype(int) - upright).max() <= 2


@pytest.mark.parametrize("suffix", ["gif", "png", "webp", "avif"])
def test_an_animation_is_an_image_or_a_video_as_it_is_named(suffix, tmp_path):
    first, *rest = (numbered_frame(index) for index in range(1, 5))
    file = io.BytesIO()
    first.save(file, suffix, save_all=True, append_images=rest, duration=[500, 1000, 200, 800])
    (tmp_path / "moving").write_bytes(file.getvalue())
    manifest = write_lines(tmp_path / "in.jsonl", [{"parts": [{"image": "moving"}, {"video": "moving"}]}])
    image, video = built(manifest, tmp_path / "out", store="patches")[0].media
    assert numbers_of(image.pixels()) == [1]
    assert numbers_of(video.pixels()) == [1, 2, 4] and video.frame_seconds == (0, 0.5, 1.7)
