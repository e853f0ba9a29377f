"""Interleaved web documents: MMC4 and OBELICS."""

import json
from collections import defaultdict
from typing import Any

from msgspec.structs import replace

from patchweave.errors import SampleError
from patchweave.samples import Blob, Media, Part, Sample, printable
from patchweave.sources.fields import Fields, add_text, as_list, as_text, lowered
from patchweave.sources.locate import Locator, inline_blob

_TOPIC_BREAK = "END_OF_DOCUMENT_TOKEN_TO_BE_REPLACED"


def read_mmc4(fields: Fields, locator: Locator) -> list[Sample]:
    """Each image goes before the sentence that it was matched to."""
    sentences = as_list(fields.get("text_list"), "text_list")
    images = defaultdict(list)
    for entry in as_list(fields.get("image_info") or [], "image_info"):
        info = lowered(entry, "each image_info")
        index = info.get("matched_text_index")
        if not isinstance(index, int) or not 0 <= index < len(sentences):
            raise SampleError(
                "record", f"matched_text_index is {index!r:.40}, but there are {len(sentences)} sentences"
            )
        blob = _mmc4_blob(info, locator)
        images[index].append(Media("image", blob.name, (blob,)))
    parts: list[Part] = []
    for index, sentence in enumerate(sentences):
        parts += images[index]
        add_text(parts, as_text(sentence, "each entry of text_list"), " ")
    return [Sample(str(fields.get("url") or ""), "", tuple(parts), separator=" ")]


def _mmc4_blob(info: Fields, locator: Locator) -> Blob:
    name = info.get("image_name")
    if embedded := info.get("image_base64"):
        blob = embedded if isinstance(embedded, Blob) else inline_blob(as_text(embedded, "image_base64"))
        return replace(blob, name=printable(str(name or blob.name)))
    blob = locator.blob(name or info.get("raw_url"))
    return replace(blob, url=printable(str(info.get("raw_url") or blob.name))) if blob.problem else blob


def read_obelics(fields: Fields, locator: Locator) -> list[Sample]:
    """A topic break starts a new sample, so that no text is attached to another topic's picture."""
    images, texts = (as_list(fields.get(name), name) for name in ("images", "texts"))
    if len(images) != len(texts):
        raise SampleError(
            "record", f"images has {len(images)} entries and texts has {len(texts)}; they must be parallel"
        )
    topics: list[list[Part]] = [[]]
    for position, (image, text) in enumerate(zip(images, texts, strict=True)):
        if (image is None) == (text is None):
            raise SampleError("record", f"position {position} must hold an image or a text, and holds both or neither")
        if image is not None:
            topics[-1].append(locator.media("image", image))
            continue
        first, *rest = as_text(text, "each entry of texts").split(_TOPIC_BREAK)
        add_text(topics[-1], first.strip() if rest else first, "\n\n")
        for section in rest:
            topics.append([])
            add_text(topics[-1], section.strip())
    url = _page_url(fields.get("general_metadata")) or fields.get("url") or ""
    return [Sample(str(url), "", tuple(parts), separator="\n\n") for parts in list(filter(None, topics)) or [[]]]


def _page_url(metadata: Any) -> Any:
    try:
        return (json.loads(metadata) if isinstance(metadata, str) else metadata)["url"]
    except (ValueError, TypeError, KeyError):
        return None
