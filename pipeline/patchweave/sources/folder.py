"""Plain folders: each media file is a sample, and NAME.txt beside it is its caption."""

import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from msgspec.structs import replace

from patchweave.config.settings import SourceSettings
from patchweave.errors import SampleError
from patchweave.samples import Blob, Media, Sample, printable, rejected
from patchweave.sources.formats.captions import caption_sample
from patchweave.sources.locate import FOLDER, blob_at, missing
from patchweave.sources.names import is_hidden, kind_of
from patchweave.sources.text_files import decode_caption, too_long
from patchweave.storage import files

Pair = tuple[str, str | None]  # the names of a media file and of its caption


@dataclasses.dataclass(frozen=True, slots=True)
class Folder:
    location: str
    real_location: str
    prefix: str  # its path below the source, with a closing slash
    names: Sequence[str] = ()  # of its files, sorted
    subfolders: Sequence[str] = ()
    entries: Mapping[str, files.Entry] | None = None  # in an object store, where a listing gives sizes and times too
    problem: str = ""

    def blob(self, name: str) -> Blob:
        return blob_at(f"{self.location}/{name}", self.prefix + name, self.entries) or missing(self.prefix + name)

    def only(self, pairs: Iterable[Pair]) -> "Folder":
        """Return what a worker needs of this folder to read some of its files."""
        entries = self.entries and {name: self.entries[name] for pair in pairs for name in pair if name}
        return Folder(self.location, self.real_location, self.prefix, entries=entries)


def real_location(location: str) -> str:
    return location if files.is_remote(location) else os.path.realpath(location)


def list_folder(location: str, prefix: str = "") -> Folder:
    folder = Folder(location, real_location(location or "/"), prefix)
    try:
        if files.is_remote(location):
            entries = files.list_entries(location)
            folder = dataclasses.replace(folder, entries=entries)
            is_file = {name: not entry.is_folder for name, entry in entries.items()}
        else:
            with os.scandir(location or "/") as found:  # which spares a `stat` of every plain file
                is_file = {
                    e.name: e.is_file(follow_symlinks=False) or folder.blob(e.name).problem != FOLDER for e in found
                }
    except OSError as error:
        return dataclasses.replace(folder, problem=f"cannot list the folder: {error.strerror}")
    names = sorted(name for name in is_file if not is_hidden(name))
    return dataclasses.replace(
        folder, names=list(filter(is_file.get, names)), subfolders=[n for n in names if not is_file[n]]
    )


def walk(folder: Folder, enter: Callable[[str], bool] = bool, above: tuple[str, ...] = ()) -> Iterator[Folder]:
    """Yield a folder and those below it, parents first, in a fixed order. `enter` judges a subfolder by its prefix."""
    if folder.real_location in above or _is_our_dataset(folder):  # a link back to a parent, or an output in its source
        return
    yield folder
    for name in folder.subfolders:
        if enter(prefix := f"{folder.prefix}{name}/"):
            yield from walk(list_folder(f"{folder.location}/{name}", prefix), enter, (*above, folder.real_location))


def _is_our_dataset(folder: Folder) -> bool:
    marks = (blob_at(f"{folder.location}/state/{name}", name) for name in ("lock", "settings.json"))
    return "state" in folder.subfolders and any(mark and not mark.problem for mark in marks)


def is_caption(name: str) -> bool:
    return name[-4:].lower() == ".txt"


def caption_finder(names: Iterable[str]) -> Callable[[str], str | None]:
    """Return a function from a media file's name to its caption file. A match in the same letter case comes first."""
    exact = {name[:-4]: name for name in filter(is_caption, names)}
    any_case = {stem.lower(): name for stem, name in exact.items()}

    def caption_of(name: str) -> str | None:
        stem = name.rpartition(".")[0]
        return exact.get(name) or any_case.get(name.lower()) or exact.get(stem) or any_case.get(stem.lower())

    return caption_of if exact else lambda name: None


def read_pairs(folder: Folder, pairs: Sequence[Pair], root: str, settings: SourceSettings) -> Iterator[Sample]:
    """Yield the samples of some of a folder's media files. `root` is the real location of the source."""
    for name, caption_name in pairs:
        blob = folder.blob(name)
        try:
            caption = (
                _read_caption(caption_file := folder.blob(caption_name), blob, root, settings) if caption_name else None
            )
        except SampleError as error:
            yield replace(
                rejected(blob.name, caption_file.name, error.rejection), origin=blob.name, key=printable(name)
            )
            continue
        sample = caption_sample([Media(kind_of(name) or "image", blob.name, (blob,))], caption)
        yield replace(sample, id=blob.name, origin=blob.name, key=printable(name))


def _read_caption(file: Blob, picture: Blob, root: str, settings: SourceSettings) -> str:
    if file.problem:
        raise SampleError(*file.problem)
    if file.size > settings.max_record_bytes:
        raise too_long("the caption", settings.max_record_bytes)
    if not files.is_remote(file.location) and os.path.islink(file.location):
        # A link could pull any file on the machine into the text. A hub cache keeps both targets in one folder.
        target = os.path.realpath(file.location)
        is_beside = picture.location and os.path.dirname(target) == os.path.dirname(os.path.realpath(picture.location))
        if not (is_beside or target.startswith(f"{root.rstrip('/')}/")):
            raise SampleError("record", "the caption is a link that leads outside the source; copy it there")
    try:
        data = files.read_bytes(file.location)
    except OSError as error:
        raise SampleError("unreadable", f"cannot read the caption: {error.strerror}") from None
    return decode_caption(data, settings.encoding).replace("\r\n", "\n").replace("\r", "\n")
