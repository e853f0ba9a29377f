"""Interleaved web documents: MMC4, OBELICS and MINT-1T."""

from collections import defaultdict
from typing import Any

from msgspec.structs import replace
from PIL import TiffImagePlugin

from patchweave.errors import SampleError
from patchweave.samples import Blob, Media, Sample, printable
from patchweave.sources.blobs import open_blob
from patchweave.sources.fields import Fields
from patchweave.sources.locate import Locator, inline_blob
from patchweave.sources.names import public_name, quoted
from patchweave.sources.values import as_list, as_text, is_absent, is_list_as_text, joined, parse_record

_TOPIC_BREAK = "END_OF_DOCUMENT_TOKEN_TO_BE_REPLACED"


def is_mmc4(fields: Fields) -> bool:
    return bool(fields.first("textlist"))


def read_mmc4(fields: Fields, locator: Locator) -> list[Sample]:
    """Put each image before the sentence that it was matched to."""
    sentences = as_list(fields.take("textlist"), "text_list")
    images: dict[int, list[Media]] = defaultdict(list)
    for entry in as_list(fields.take("imageinfo") or [], "image_info"):
        info = fields.inside("imageinfo", entry)
        index = info.take("matchedtextindex")
        if not isinstance(index, int) or not 0 <= index < len(sentences):
            cause = f"matched_text_index is {quoted(index)}, but there are {len(sentences)} sentences"
            raise SampleError("record", cause)
        blob = _mmc4_blob(info, locator)
        images[index].append(Media("image", blob.name, (blob,)))
    pieces: list[str | Media] = []
    for index, sentence in enumerate(sentences):
        pieces += [*images[index], as_text(sentence, "each entry of text_list")]
    return [Sample(_page_url(fields), "", joined(pieces, " "), separator=" ")]


def _mmc4_blob(info: Fields, locator: Locator) -> Blob:
    name, url = info.take("imagename"), info.take("rawurl")
    if embedded := info.take("imagebase64"):
        blob = embedded if isinstance(embedded, Blob) else inline_blob(as_text(embedded, "image_base64"))
        return replace(blob, name=public_name(name) if isinstance(name, str) and name else blob.name)
    blob = locator.blob(name or url)
    return replace(blob, url=printable(str(url or blob.name))) if blob.problem else blob


def is_obelics(fields: Fields) -> bool:
    lists = (fields.peek("texts"), fields.peek("images"))
    return all(isinstance(value, list) or (fields.is_csv and is_list_as_text(value)) for value in lists)


def read_obelics(fields: Fields, locator: Locator) -> list[Sample]:
    """Read parallel lists. A topic break starts a new sample, so that no text follows another topic's picture."""
    images, texts = (as_list(fields.take(name), name) for name in ("images", "texts"))
    if len(images) != len(texts):
        raise SampleError(
            "record", f"images has {len(images)} entries and texts has {len(texts)}; they must be parallel"
        )
    items = iter(_document_images([image for image in images if not is_absent(image)], locator))
    topics: list[list[str | Media]] = [[]]
    for position, (image, text) in enumerate(zip(images, texts, strict=True)):
        if text is None if is_absent(image) else text:
            raise SampleError("record", f"position {position} must hold an image or a text, and holds both or neither")
        if not is_absent(image):
            topics[-1].append(next(items))
            continue
        first, *rest = as_text(text, "each entry of texts").split(_TOPIC_BREAK)
        topics[-1].append(first.strip() if rest else first)
        topics += [[section.strip()] for section in rest]
    url, documents = _page_url(fields), [joined(topic, "\n\n") for topic in topics]
    return [Sample(url, "", parts, separator="\n\n") for parts in list(filter(None, documents)) or [()]]


def _document_images(values: list[Any], locator: Locator) -> list[Media]:
    """Find a document's images. In MINT-1T they are only labels, for the pages of the TIFF beside the record."""
    named = [locator.media("image", value) for value in values]
    tiff = locator.members.get("tiff") or locator.members.get("tif")
    if tiff is None or not all(item.blobs[0].problem for item in named):
        return named
    if (pages := _count_pages(tiff)) != len(values):
        raise SampleError("record", f"images has {len(values)} entries, but {tiff.name} has {pages} pages")
    blobs = (replace(tiff, name=f"{tiff.name}, page {page + 1}", page=page) for page in range(pages))
    return [Media("image", blob.name, (blob,)) for blob in blobs]


def _count_pages(tiff: Blob) -> int:
    with open_blob(tiff) as file:
        try:
            return TiffImagePlugin.TiffImageFile(file).n_frames
        except Exception as error:  # Pillow raises many types for bad bytes
            raise SampleError("damaged", f"{tiff.name}: its pages cannot be counted") from error


def _page_url(fields: Fields) -> str:
    metadata = fields.peek("generalmetadata")
    metadata = parse_record(metadata) if isinstance(metadata, str) else metadata
    url = (metadata.get("url") if isinstance(metadata, dict) else None) or fields.take("url")
    return url if isinstance(url, str) else ""
