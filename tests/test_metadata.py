"""The `encoded` store keeps a picture's pixels, and nothing else that its file held."""

import io
import json
import struct
import zlib

import av
import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from support import CASES, GPT2, built, noise_image, numbered_frame, numbers_of, video, write_lines

SECRET = b"Alice's house"
XMP = b'<x:xmpmeta xmlns:x="adobe:ns:meta/">' + SECRET + b"</x:xmpmeta>"
P3 = Image.open(CASES / "awkward/display_p3.jpg").info["icc_profile"]


def saved(image, kind, **settings):
    image.save(file := io.BytesIO(), kind, **settings)
    return file.getvalue()


def segment(marker, data):
    return bytes([0xFF, marker]) + struct.pack(">H", len(data) + 2) + data


def chunk(name, data):
    return struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))


def files_with_secrets():
    picture, other, exif = noise_image((60, 44)), noise_image((60, 44), 1), Image.Exif()
    exif[0x0112], exif[0x013B] = 6, SECRET.decode()
    exif.get_ifd(0x8825)[0x001B] = SECRET
    tagged = {"exif": exif.tobytes(), "xmp": XMP, "icc_profile": P3}
    frames = {"save_all": True, "append_images": [other]}
    clear, text = picture.convert("RGBA"), PngImagePlugin.PngInfo()
    clear.putalpha(other.convert("L"))
    text.add_text("Author", SECRET.decode(), zip=True)
    text.add_itxt("XML:com.adobe.xmp", XMP.decode())
    files = {f"tagged.{kind}": saved(picture, kind, **tagged) for kind in ("jpeg", "png", "webp", "avif", "tiff")}
    files |= {f"clear.{kind}": saved(clear, kind, **tagged) for kind in ("png", "webp", "avif")}
    files |= {f"moving.{kind}": saved(picture, kind, **tagged, **frames) for kind in ("png", "webp", "tiff")}
    jpeg, png = saved(picture, "jpeg", progressive=True, restart_marker_blocks=2), saved(picture, "png", pnginfo=text)
    jfif = jpeg[6:18] + b"\5\1" + SECRET + b"\0\0"
    extras = segment(0xED, b"Photoshop 3.0\0" + SECRET) + segment(0xEB, SECRET) + segment(0xE0, b"JFXX\0\x10" + jpeg)
    last_scan = jpeg.rindex(b"\xff\xda")
    files |= {
        "segments.jpg": jpeg[:2] + segment(0xE0, jfif) + extras + jpeg[20:],
        "between-scans.jpg": jpeg[:last_scan] + segment(0xFE, SECRET) + jpeg[last_scan:],
        "second-picture.jpg": saved(picture, "mpo", **tagged, **frames),
        "false-profile.jpg": saved(picture, "jpeg", icc_profile=SECRET * 20),
        "cmyk.jpg": saved(picture.convert("CMYK"), "jpeg", exif=exif),
        "cmyk.tiff": saved(picture.convert("CMYK"), "tiff", exif=exif),
        "text.png": png[:-12] + chunk(b"prVt", SECRET) + chunk(b"eXIf", exif.tobytes()[6:]) + png[-12:],
        "lossless.webp": saved(clear, "webp", lossless=True, **tagged),
        "comment.gif": saved(picture, "gif", comment=SECRET, **frames),
        "plain.bmp": saved(picture, "bmp"),
        "plain.webp": saved(picture, "webp"),
        "rotated.heic": (CASES / "awkward/rotated.heic").read_bytes() + struct.pack(">I4s", 8 + len(SECRET), b"free"),
    }
    return {name: data + SECRET for name, data in files.items()}


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    folder = tmp_path_factory.mktemp("secrets")
    for name, data in files_with_secrets().items():
        (folder / name).write_bytes(data)
    return [built(folder, tmp_path_factory.mktemp(store), store=store) for store in ("encoded", "patches")]


@pytest.mark.parametrize("name", files_with_secrets())
def test_nothing_but_the_picture_is_kept(name, stores):
    encoded, patches = (dataset[name].media[0] for dataset in stores)
    data = encoded.payload.data.tobytes()
    image = Image.open(io.BytesIO(data))
    image.load()
    assert SECRET not in data and SECRET.decode() not in str(image.info) and getattr(image, "n_frames", 1) == 1
    assert image.format == "TIFF" or set(image.getexif()) <= {0x0112}
    assert image.format != "JPEG" or data.count(b"\xff\xd8") == 1
    assert np.array_equal(encoded.pixels(), patches.pixels())


@pytest.mark.parametrize("name", ["tagged.jpeg", "tagged.png", "tagged.webp"])
def test_common_formats_are_not_coded_again_and_still_suit_other_viewers(name, stores):
    source, data = files_with_secrets()[name], stores[0][name].media[0].payload.data.tobytes()
    image = Image.open(io.BytesIO(data))
    assert len(data) < len(source) and data[len(data) // 2 :][:200] in source
    assert image.getexif()[0x0112] == 6 and image.info["icc_profile"] == P3


@pytest.mark.parametrize("model", ["vit-b16", "llava-1.5", "flamingo"])
def test_a_video_named_as_an_image_leaves_only_its_first_frame(model, tmp_path):
    path = video(tmp_path / "clip.mp4", 20, frames=map(numbered_frame, range(5, 25)), audio_seconds=2)
    with av.open(path) as source, av.open(tmp_path / "tagged.mp4", "w") as copy:
        copy.metadata["title"] = SECRET.decode()
        stream = copy.add_stream_from_template(source.streams.video[0])
        for packet in filter(lambda packet: packet.size, source.demux(video=0)):
            packet.stream = stream
            copy.mux(packet)
    manifest = write_lines(tmp_path / "in.jsonl", [json.dumps({"parts": [{"image": "tagged.mp4"}]})])
    encoded, patches = (
        built(manifest, tmp_path / store, store=store, model=model, tokenizer=GPT2)[0].media[0]
        for store in ("encoded", "patches")
    )
    data = encoded.payload.data.tobytes()
    assert SECRET not in data and numbers_of(np.asarray(Image.open(io.BytesIO(data)))[None]) == [5]
    assert np.array_equal(encoded.pixels(), patches.pixels())
