"""Draws the pictures, the clip and the manifest of the demo."""

import json
import math
from pathlib import Path
from typing import Any

import av
from PIL import Image, ImageDraw

_SIZE = (480, 360)
MARK = "drawn-by-patchweave-demo"
_SAMPLES: dict[str, list[dict[str, Any]]] = {
    "two-skies": [
        {"text": "The hills at noon:"},
        {"image": "noon.jpg"},
        {"text": "A yellow sun stands high in a blue sky. Hours later,"},
        {"image": "dusk.jpg"},
        {"text": "the same sun sinks behind the ridge."},
    ],
    "a-day": [{"video": "day.mp4"}, {"text": "The sun rises on the left, crosses the sky and sets on the right."}],
    "sideways": [{"image": "sideways.jpg"}, {"text": "Saved on its side, as phones do, and turned upright."}],
    "badge": [{"image": "badge.png"}, {"text": "A transparent badge, over white. Typing <image> here is just text."}],
    "evening": [
        {"image": "dusk.jpg"},
        {"text": "An orange sky."},
        {"video": "day.mp4", "start": 5},
        {"text": "The sun goes down."},
    ],
    "failed-download": [{"image": "error-page.jpg"}, {"text": "This one is rejected, with its reason."}],
}


def draw_media(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    _landscape(0.5).save(folder / "noon.jpg", quality=92)
    _landscape(0.9).save(folder / "dusk.jpg", quality=92)
    exif = Image.Exif()
    exif[0x0112] = 6
    _landscape(0.2).transpose(Image.Transpose.ROTATE_90).save(folder / "sideways.jpg", quality=92, exif=exif)
    badge = Image.new("RGBA", (400, 400))
    ImageDraw.Draw(badge).regular_polygon((200, 200, 180), 6, fill=(37, 99, 201))
    ImageDraw.Draw(badge).circle((200, 200), 80, fill=(250, 204, 21))
    badge.save(folder / "badge.png")
    (folder / "error-page.jpg").write_text("<!doctype html><title>404 Not Found</title>")
    with av.open(folder / "day.mp4", "w") as container:
        stream: Any = container.add_stream(
            "libx264", rate=12, width=_SIZE[0], height=_SIZE[1], options={"preset": "veryfast"}
        )
        for index in range(96):
            container.mux(stream.encode(av.VideoFrame.from_image(_landscape(0.08 + index / 108))))  # type: ignore[no-untyped-call]
        container.mux(stream.encode())
    lines = (json.dumps({"id": name, "parts": parts}) + "\n" for name, parts in _SAMPLES.items())
    (folder / "samples.jsonl").write_text("".join(lines))
    (folder / f".{MARK}").touch()


def _landscape(hour: float) -> Image.Image:
    """`hour` runs from 0 at sunrise to 1 at sunset."""
    (width, height), light = _SIZE, math.sin(math.pi * hour) ** 1.5

    def lit(low: tuple[int, ...], high: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(round(dark + (bright - dark) * light) for dark, bright in zip(low, high, strict=True))

    top, horizon = (
        Image.new("RGB", _SIZE, c) for c in (lit((70, 40, 110), (60, 140, 235)), lit((255, 130, 40), (205, 235, 255)))
    )
    image = Image.composite(horizon, top, Image.linear_gradient("L").resize(_SIZE).point(lambda v: min(255, v * 1.5)))
    draw = ImageDraw.Draw(image)
    draw.circle((width * hour, height * (0.66 - 0.48 * light)), 38, fill=lit((255, 200, 110), (255, 225, 70)))
    for level, phase, colour in (
        (0.66, 1, lit((60, 45, 80), (95, 165, 110))),
        (0.8, 4, lit((30, 30, 50), (45, 120, 70))),
    ):
        ridge = [(x, height * (level + 0.06 * math.sin(x / 70 + phase))) for x in range(0, width + 1, 4)]
        draw.polygon([*ridge, (width, height), (0, height)], fill=colour)
    for x in (70, 120, 390):
        draw.polygon([(x, 235), (x - 24, 320), (x + 24, 320)], fill=lit((15, 18, 30), (20, 80, 50)))
    return image
