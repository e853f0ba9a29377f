"""patchweave's own manifest: an ordered list of text, image and video parts."""

from patchweave.errors import SampleError
from patchweave.samples import Media, Sample
from patchweave.sources.fields import Fields
from patchweave.sources.formats.spans import timed
from patchweave.sources.locate import Locator
from patchweave.sources.values import as_list, as_text, is_absent, joined


def is_native(fields: Fields) -> bool:
    return bool(fields.first("parts"))


def read_native(fields: Fields, locator: Locator) -> list[Sample]:
    entries = enumerate(as_list(fields.take("parts"), "parts"), 1)
    return [Sample("", "", joined(_piece(fields.inside("parts", entry), n, locator) for n, entry in entries))]


def _piece(part: Fields, number: int, locator: Locator) -> str | Media:
    given = [name for name in ("text", "image", "video") if part.first(name)]
    match [name for name in given if not is_absent(part.take(name))] or given:
        case ["text"]:
            return as_text(part.take("text"), f"part {number}")
        case ["image"]:
            return locator.media("image", part.take("image"))
        case ["video"]:
            return timed(locator.media("video", part.take("video")), part)
    raise SampleError("record", f"part {number} must have exactly one of text, image and video; it has {part.names()}")
