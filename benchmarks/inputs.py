"""Makes the benchmark's inputs from a folder of photos and videos, or from drawn ones."""

import functools
import io
import itertools
import os
import tarfile
from pathlib import Path

import av
import numpy as np
from PIL import Image, ImageFilter, ImageOps

MINUTE_CLIPS = 24
FRAME_RATE = 30


class Inputs:
    """Each property is a folder, made when first asked for. Repeats are hard links, so the disk holds few bytes."""

    def __init__(self, work, media, scale):
        self.work, self.media, self.scale = Path(work), media and Path(media), scale

    def folder(self, name):
        path = self.work / f"{name}-{self.scale:g}"
        if not path.exists():
            partial = path.with_name(f"{path.name}-partial")
            partial.mkdir(parents=True)
            getattr(self, f"_make_{name}")(partial)
            partial.rename(path)
        return path

    def _repeat(self, originals, count, folder, prefix=""):
        for index, original in zip(range(max(2, round(count * self.scale))), itertools.cycle(originals)):
            os.link(original, folder / f"{prefix}{index:06}{original.suffix.lower()}")

    def _originals(self, name, contents, suffix):
        folder = self.work / "originals" / name
        if not folder.exists():
            folder.mkdir(parents=True)
            for index, data in enumerate(contents):
                (folder / f"{index:04}{suffix}").write_bytes(data)
        return sorted(folder.iterdir())

    @functools.cached_property
    def _photos(self):
        found = self.media and sorted(p for p in self.media.rglob("*") if p.suffix.lower() in (".jpg", ".jpeg"))
        small = [path.read_bytes() for path in found or () if np.prod(Image.open(path).size) < 1e6]
        return self._originals(
            "photos", small or (_saved(_drawn(seed), "JPEG", quality=92) for seed in range(60)), ".jpg"
        )

    def _pictures(self):
        return (Image.open(path).convert("RGB") for path in self._photos)

    @functools.cached_property
    def _clips(self):
        found = self.media and sorted(self.media.rglob("*.mp4"))
        h264 = [path.read_bytes() for path in found or () if _codec(path) == "h264"]
        drawn = (_encoded(_panning(_drawn(seed), 10 * FRAME_RATE), 250) for seed in range(6))
        return self._originals("clips", h264 or drawn, ".mp4")

    @functools.cached_property
    def _minutes(self):
        def footage(path):
            while True:
                with av.open(path) as container:
                    yield from (
                        frame.to_ndarray(format="rgb24", width=640, height=360) for frame in container.decode(video=0)
                    )

        encoded = (
            _encoded(itertools.islice(footage(path), 60 * FRAME_RATE), 2 * FRAME_RATE) for path in self._clips[:4]
        )
        return self._originals("minutes", encoded, ".mp4")

    def _make_photos(self, folder):
        self._repeat(self._photos, 10_000, folder)

    def _make_twenty(self, folder):
        for path in self._photos[:20]:
            os.link(path, folder / path.name)

    def _make_large(self, folder):
        def enlarged(picture):
            # Grain brings a smooth enlargement up to the 3 MB or so of a camera's file.
            grain = np.random.default_rng(0).normal(0, 4, (3000, 4000, 1))
            pixels = np.asarray(picture.resize((4000, 3000), Image.Resampling.BICUBIC)) + grain
            return _saved(Image.fromarray(pixels.clip(0, 255).astype(np.uint8)), "JPEG", quality=92)

        self._repeat(
            self._originals("large", map(enlarged, itertools.islice(self._pictures(), 12)), ".jpg"), 800, folder
        )

    def _make_png(self, folder):
        self._repeat(self._originals("png", (_saved(p, "PNG") for p in self._pictures()), ".png"), 4000, folder)

    def _make_webp(self, folder):
        self._repeat(
            self._originals("webp", (_saved(p, "WEBP", quality=85) for p in self._pictures()), ".webp"), 4000, folder
        )

    def _make_qwen(self, folder):
        self._repeat(self._photos, 3000, folder)

    def _make_tars(self, folder):
        small = [_saved(ImageOps.pad(p, (256, 256), color="white"), "JPEG", quality=95) for p in self._pictures()]
        pictures, per_tar = itertools.cycle(small), max(1, round(2500 * self.scale))
        for number in range(4):
            with tarfile.open(folder / f"{number:05}.tar", "w") as archive:
                for index in range(number * per_tar, (number + 1) * per_tar):
                    caption = f"Photograph number {index}, which shows an animal outdoors on a bright afternoon."
                    for suffix, data in (("jpg", next(pictures)), ("txt", caption.encode())):
                        member = tarfile.TarInfo(f"{index:09}.{suffix}")
                        member.size = len(data)
                        archive.addfile(member, io.BytesIO(data))

    def _make_clips(self, folder):
        self._repeat(self._clips, 135, folder)

    def _make_many_clips(self, folder):
        self._repeat(self._clips, 3000, folder)

    def _make_minutes(self, folder):
        self._repeat(self._minutes, MINUTE_CLIPS, folder)

    def _make_many_minutes(self, folder):
        self._repeat(self._minutes, 300, folder)

    def _make_long(self, folder):
        joined(sorted(self.folder("minutes").iterdir()), folder / "long.mp4")

    def _make_mix(self, folder):
        self._repeat(self._photos, 3000, folder)
        for number in range(3):
            os.link(self.folder("long") / "long.mp4", folder / f"video{number}.mp4")


def joined(minutes, path):
    """One-minute clips end to end, without encoding them again."""
    with av.open(path, "w") as target:
        stream = None
        for minute, clip in enumerate(minutes):
            with av.open(clip) as source:
                stream = stream or target.add_stream_from_template(source.streams.video[0])
                for packet in (packet for packet in source.demux(video=0) if packet.size):
                    shift = int(60 * minute / packet.time_base)
                    packet.pts, packet.dts, packet.stream = packet.pts + shift, packet.dts + shift, stream
                    target.mux(packet)
    return path


def _codec(path):
    with av.open(path) as container:
        return container.streams.video[0].codec_context.name


def _saved(image, kind, **settings):
    file = io.BytesIO()
    image.save(file, kind, **settings)
    return file.getvalue()


def _drawn(seed, size=(500, 400)):
    """Noise at every scale, which compresses about as a photograph does."""
    random = np.random.default_rng(seed)
    layers = (Image.fromarray(random.integers(0, 256, (side, side, 3), np.uint8)) for side in (4, 12, 40, 130, 400))
    pixels = sum(
        np.asarray(layer.resize(size, Image.Resampling.BICUBIC)) * share
        for layer, share in zip(layers, (0.4, 0.25, 0.15, 0.1, 0.1), strict=True)
    )
    return Image.fromarray(pixels.astype(np.uint8)).filter(ImageFilter.SHARPEN)


def _panning(picture, frames):
    wide = np.asarray(picture.resize((640 + frames, 360)))
    return (np.ascontiguousarray(wide[:, shift : shift + 640]) for shift in range(frames))


def _encoded(frames, keyframe_interval):
    file = io.BytesIO()
    with av.open(file, "w", "mp4") as container:
        options = {"g": str(keyframe_interval), "sc_threshold": "0"}
        stream = container.add_stream("libx264", rate=FRAME_RATE, width=640, height=360, options=options)
        for pixels in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        container.mux(stream.encode())
    return file.getvalue()
