"""Plain folders: each media file is a sample, and NAME.txt beside it is its caption."""

import os
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from msgspec.structs import replace

from patchweave.samples import Blob, Kind, Media, Sample, printable
from patchweave.sources.captions import caption_sample
from patchweave.sources.locate import FOLDER, Locator, missing
from patchweave.sources.names import kind_of
from patchweave.sources.text_files import NOT_TEXT, UNDECODED
from patchweave.storage import files


@dataclass(frozen=True, slots=True)
class Folder:
    location: str
    prefix: str  # its path below the source, with a closing slash
    names: list[str]
    problem: str = ""

    def blob(self, name: str, locator: Locator) -> Blob:
        return locator.at(f"{self.location}/{name}", self.prefix + name) or missing(self.prefix + name)


def walk(
    location: str, locator: Locator, enter: Callable[[str], bool] = bool, prefix: str = "", above: tuple[str, ...] = ()
) -> Iterator[Folder]:
    """Every folder with the names of its files, parents first, in a fixed order. `enter` judges a prefix."""
    real = location if files.is_remote(location) else os.path.realpath(location)
    if real in above:  # a link back to a parent
        return
    try:
        names = locator.names_in(location)
    except OSError as error:
        yield Folder(location, prefix, [], f"cannot list the folder: {error.strerror}")
        return
    if "state" in names and any(files.stat(f"{location}/state/{name}") for name in ("lock", "settings.json")):
        return  # one of our datasets, such as an output inside its own source
    folder = Folder(location, prefix, names)
    subfolders = [
        name for name in locator.maybe_folders(location, names) if folder.blob(name, locator).problem == FOLDER
    ]
    skipped = set(subfolders)
    yield Folder(location, prefix, [name for name in names if name not in skipped])
    for name in subfolders:
        if enter(f"{prefix}{name}/"):
            yield from walk(f"{location}/{name}", locator, enter, f"{prefix}{name}/", (*above, real))


def read_media_files(
    folder: Folder, locator: Locator, others: Counter[str], wanted: Callable[[str], bool] | None = None
) -> Iterator[Sample]:
    """Counts in `others`, by extension, the files that are neither media nor captions."""
    if folder.problem:
        name = printable(folder.prefix or folder.location)
        yield Sample(name, name, problem=f"{name}: {folder.problem}")
    captions = {name[:-4]: name for name in folder.names if name.lower().endswith(".txt")}
    by_case = {stem.lower(): name for stem, name in captions.items()}
    unused = set(captions.values())
    for name in filter(wanted, folder.names):
        if kind := kind_of(name):
            stems = (name, name.rpartition(".")[0])
            caption = next(filter(None, (captions.get(s) or by_case.get(s.lower()) for s in stems)), None)
            unused.discard(caption)
            yield file_sample(
                kind, folder.blob(name, locator), folder.blob(caption, locator) if caption else None, locator
            )
        elif name[:-4] not in captions or captions[name[:-4]] != name:
            others[os.path.splitext(name)[1].lower() or "no extension"] += 1
    others.update(".txt" for _ in filter(wanted, unused))


def file_sample(kind: Kind, blob: Blob, caption_file: Blob | None, locator: Locator) -> Sample:
    caption = None
    if caption_file is not None:
        caption, problem = _read_caption(caption_file, locator)
        if problem:
            return Sample(blob.name, blob.name, problem=f"{caption_file.name}: {problem}")
    return replace(caption_sample([Media(kind, blob.name, (blob,))], caption), id=blob.name, origin=blob.name)


def _read_caption(file: Blob, locator: Locator) -> tuple[str, str]:
    if file.problem or file.size > locator.options.max_record_bytes:
        return "", file.problem or "the caption is longer than max_record_bytes"
    try:
        text = files.read_bytes(file.location).decode(locator.options.encoding, "surrogateescape")
    except (OSError, UnicodeError) as error:
        return "", f"cannot read the caption: {getattr(error, 'strerror', error)}"
    return text.replace("\r\n", "\n").replace("\r", "\n"), f"the caption {NOT_TEXT}" if UNDECODED.search(text) else ""
