"""Plain folders: each media file is a sample, and NAME.txt beside it is its caption."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from msgspec.structs import replace

from patchweave.errors import Rejection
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
        yield Sample(name, name, problem=Rejection("unreadable", f"{name}: {folder.problem}"))
    caption_of = caption_finder(folder.names)
    unused = set(filter(_is_caption, folder.names))
    for name in filter(wanted, folder.names):
        if kind := kind_of(name):
            caption = caption_of(name)
            unused.discard(caption)
            yield file_sample(kind, folder, name, caption, locator)
        elif not _is_caption(name):
            others[os.path.splitext(name)[1].lower() or "no extension"] += 1
    others.update(".txt" for _ in filter(wanted, unused))


def caption_finder(names: Iterable[str]) -> Callable[[str], str | None]:
    """From a media file's name to its caption file among `names`. A match in the same letter case comes first."""
    exact = {name[:-4]: name for name in filter(_is_caption, names)}
    any_case = {stem.lower(): name for stem, name in exact.items()}

    def caption_of(name: str) -> str | None:
        stems = (name, name.rpartition(".")[0])
        return next(filter(None, (exact.get(stem) or any_case.get(stem.lower()) for stem in stems)), None)

    return caption_of


def _is_caption(name: str) -> bool:
    return name.lower().endswith(".txt")


def file_sample(kind: Kind, folder: Folder, name: str, caption_name: str | None, locator: Locator) -> Sample:
    blob, caption = folder.blob(name, locator), None
    if caption_name is not None:
        caption_file = folder.blob(caption_name, locator)
        caption, problem = _read_caption(caption_file, locator)
        if problem:
            return Sample(blob.name, blob.name, problem=Rejection("unreadable", f"{caption_file.name}: {problem}"))
    return replace(caption_sample([Media(kind, blob.name, (blob,))], caption), id=blob.name, origin=blob.name)


def _read_caption(file: Blob, locator: Locator) -> tuple[str, str]:
    if file.problem or file.size > locator.options.max_record_bytes:
        return "", file.problem.message if file.problem else "the caption is longer than max_record_bytes"
    try:
        text = files.read_bytes(file.location).decode(locator.options.encoding, "surrogateescape")
    except (OSError, UnicodeError) as error:
        return "", f"cannot read the caption: {getattr(error, 'strerror', error)}"
    return text.replace("\r\n", "\n").replace("\r", "\n"), f"the caption {NOT_TEXT}" if UNDECODED.search(text) else ""
