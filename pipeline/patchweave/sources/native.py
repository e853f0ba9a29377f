"""patchweave's own manifest: an ordered list of text, image and video parts."""

from patchweave.errors import SampleError
from patchweave.samples import Part, Sample
from patchweave.sources.fields import Fields, add_text, as_list, as_text, lowered
from patchweave.sources.locate import Locator


def read_native(fields: Fields, locator: Locator) -> list[Sample]:
    parts: list[Part] = []
    for number, entry in enumerate(as_list(fields.get("parts"), "parts"), 1):
        part = lowered(entry, f"part {number}")
        match [name for name in ("text", "image", "video") if part.get(name) is not None]:
            case ["text"]:
                add_text(parts, as_text(part["text"], f"part {number}"))
            case ["image"]:
                parts.append(locator.media("image", part["image"]))
            case ["video"]:
                parts.append(locator.media("video", part["video"], part))
            case _:
                raise SampleError(
                    "record", f"part {number} must have exactly one of text, image and video; it has {list(part)}"
                )
    return [Sample("", "", tuple(parts))]
