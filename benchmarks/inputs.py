"""Makes each folder of inputs once, from a folder of photos and videos or from drawn ones.

Inputs repeat a few originals, but no two have the same bytes, since a build would decode those only once.
"""

import functools
import itertools
import json
import random
import shutil
import tarfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image, ImageOps

from media_files import Encoding, drawn, encoded, enlarged, looped, numbered, panning, picture_of, saved

ENCODINGS = {
    "720p": Encoding("libx264", (1280, 720), 250, 20),
    "1080p": Encoding("libx264", (1920, 1080), 60),
    "4k": Encoding("libx264", (3840, 2160), 60, 5),
    "short_gop": Encoding("libx264", (1280, 720), 12),
    "hevc": Encoding("libx265", (1280, 720), 250),
    "vp9": Encoding("libvpx-vp9", (1280, 720), 128),
    "av1": Encoding("libsvtav1", (1280, 720), 160),
    "minutes": Encoding("libx264", (640, 360), 60, 60),
}
# Folders of plain files: their originals, and how many copies they hold.
COPIES = {
    "photos": ("photos", 10_000),
    "photos_5000": ("photos", 5000),
    "photos_400": ("photos", 400),
    "photos_20": ("photos", 20),
    "large": ("large", 500),
    "png": ("png", 3000),
    "webp": ("webp", 2500),
    "clips": ("clips", 135),
    "clips_64": ("clips", 64),
    "clips_1250": ("clips", 1250),
    "720p": ("720p", 24),
    "1080p": ("1080p", 24),
    "4k": ("4k", 12),
    "short_gop": ("short_gop", 160),
    "hevc": ("hevc", 48),
    "vp9": ("vp9", 40),
    "av1": ("av1", 40),
    "minutes": ("minutes", 300),
    "dots": ("dot", 200_000),
}
# Folders with a chats.jsonl: how many conversations, each about its own photo, and the exchanges in each.
CHATS = {"chats_500": (500, 2), "chats_4000": (4000, 2), "short_turns": (2000, 30)}
NAMES = (*COPIES, *CHATS, "tars", "dot_tars", "dot_tables")


class Inputs:
    def __init__(self, work, media, scale):
        self.work, self.media, self.scale = Path(work), media and Path(media), scale

    def scaled(self, count):
        return max(2, round(count * self.scale))

    def folder(self, name):
        if name in COPIES:
            return self._made(name, functools.partial(self._copy, *COPIES[name]))
        if name in CHATS:
            return self._made(name, functools.partial(self._make_chats, *CHATS[name]))
        return self._made(name, getattr(self, f"_make_{name}"))

    def files(self, name):
        return sorted(self.folder(name).iterdir())

    def _made(self, name, make):
        path, partial = self.work / name, self.work / f"{name}-partial"
        if not path.exists():
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)
            make(partial)
            partial.rename(path)
        return path

    def _originals(self, kind):
        def make(folder):
            suffix, contents = self._contents(kind)
            for index, data in enumerate(contents):
                (folder / f"{index:04}{suffix}").write_bytes(data)

        return sorted(self._made(f"originals/{kind}", make).iterdir())

    def _contents(self, kind):
        """Return the suffix and the bytes of the originals of that kind."""
        found = sorted(self.media.rglob("*")) if self.media else []
        if kind == "photos":
            jpegs = (path for path in found if path.suffix.lower() in (".jpg", ".jpeg"))
            small = [path.read_bytes() for path in jpegs if (image := Image.open(path)).width * image.height < 1e6]
            return ".jpg", small or (saved(drawn(seed), "JPEG", quality=92) for seed in range(60))
        if kind == "clips":
            h264 = [path.read_bytes() for path in found if path.suffix == ".mp4" and picture_of(path)[0] == "h264"]
            encoding = Encoding("libx264", (640, 360), 250)
            return ".mp4", h264 or (encoded(panning(drawn(seed)), encoding) for seed in range(6))
        if encoding := ENCODINGS.get(kind):
            sharpest = max(self._originals("clips"), key=picture_of)
            seconds = max(0.5, encoding.seconds * min(1, 10 * self.scale))  # a trial run must not wait for encoders
            return ".mp4", [encoded(looped(sharpest), encoding._replace(seconds=seconds))]
        pictures = (Image.open(path).convert("RGB") for path in self._originals("photos")[: self.scaled(100)])
        return {
            "large": (".jpg", map(enlarged, itertools.islice(pictures, 12))),
            "png": (".png", (saved(picture, "PNG") for picture in pictures)),
            "webp": (".webp", (saved(picture, "WEBP", quality=85) for picture in pictures)),
            "square": (
                ".jpg",
                (saved(ImageOps.pad(p, (256, 256), color="white"), "JPEG", quality=95) for p in pictures),
            ),
            "dot": (".png", [saved(Image.new("RGB", (16, 16)), "PNG")]),
        }[kind]

    def _copies(self, kind, count):
        """Yield the name and the bytes of each."""
        originals = itertools.cycle([(path.suffix, path.read_bytes()) for path in self._originals(kind)])
        for number, (suffix, data) in enumerate(itertools.islice(originals, count)):
            yield f"{number:07}{suffix}", numbered(data, suffix, number)

    def _copy(self, kind, count, folder):
        for name, data in self._copies(kind, self.scaled(count)):
            (folder / name).write_bytes(data)

    def _make_chats(self, count, exchanges, folder):
        self._copy("photos", count, folder)
        records, draws = [], random.Random(0)
        for path in sorted(folder.iterdir()):
            messages = []
            for turn in range(2 * exchanges):
                content = [{"type": "image"}] * (turn == 0) + [{"type": "text", "text": _words(draws, 60 // exchanges)}]
                messages.append({"role": ("user", "assistant")[turn % 2], "content": content})
            records.append({"id": path.stem, "messages": messages, "images": [path.name]})
        write_lines(folder / "chats.jsonl", records)

    def _make_tars(self, folder):
        self._pack("square", 4, 2500, folder)

    def _make_dot_tars(self, folder):
        self._pack("dot", 200, 5000, folder)

    def _pack(self, kind, tars, samples_each, folder):
        copies = self._copies(kind, tars * self.scaled(samples_each))
        for number in range(tars):
            with open(folder / f"{number:05}.tar", "wb") as file:
                for name, picture in itertools.islice(copies, self.scaled(samples_each)):
                    key = name.partition(".")[0]
                    caption = f"Photograph number {key}, which shows an animal outdoors on a bright afternoon."
                    for member, data in (
                        (tarfile.TarInfo(name), picture),
                        (tarfile.TarInfo(f"{key}.txt"), caption.encode()),
                    ):
                        member.size = len(data)
                        file.write(member.tobuf(tarfile.USTAR_FORMAT) + data + bytes(-len(data) % tarfile.BLOCKSIZE))
                file.write(bytes(2 * tarfile.BLOCKSIZE))

    def _make_dot_tables(self, folder):
        """Write a Parquet file that holds the dots, and a manifest that names each ten times."""
        names = [f"../dots/{path.name}" for path in self.files("dots")]
        named = enumerate(itertools.islice(itertools.cycle(names), self.scaled(2_000_000)))
        write_lines(folder / "2000000.jsonl", ({"id": str(n), "image": p, "caption": f"row {n}"} for n, p in named))
        ids, pictures = zip(*self._copies("dot", self.scaled(200_000)), strict=True)
        table = pa.table({"id": ids, "image": pictures, "caption": [f"row {name}" for name in ids]})
        pq.write_table(table, folder / "200000.parquet", row_group_size=5000)


def write_lines(path, records):
    with open(path, "w") as file:
        file.writelines(json.dumps(record) + "\n" for record in records)
    return path


def _words(draws, count):
    words = ("the", "small", "brown", "animal", "stands", "near", "water", "under", "bright", "leaves", "and", "looks")
    return " ".join(draws.choices(words, k=count)).capitalize() + "."
