"""dataset.json, the one file that says which shards make up a dataset. docs/format.md is the specification."""

import hashlib
import re

import msgspec
import xxhash
from msgspec import Struct

from patchweave.errors import DatasetError
from patchweave.plan.budget import Totals
from patchweave.shards.description import FORMAT_VERSION, Description
from patchweave.storage import files
from patchweave.storage.lock import LOCK

MANIFEST = "dataset.json"
TOKENIZER = "tokenizer.json"
CHAT_TEMPLATE = "chat_template.jinja"
TABLES = ("samples", "media", "budget")
RETIRED = "state/retired"
SETTINGS = "state/settings.json"
FIRST_UNFINISHED = "state/unfinished"  # how release 0.1 marked a running build

_SHARD_PATH = re.compile(r"\w+/[\w-]+\.\w+")


class ShardFile(Struct, frozen=True):
    path: str
    size: int
    xxh3_128: str

    def matches(self, local_path: str) -> bool:
        with open(local_path, "rb", buffering=0) as file:
            digest = hashlib.file_digest(file, xxhash.xxh3_128)
            return (file.tell(), digest.hexdigest()) == (self.size, self.xxh3_128)


class Shard(Struct, frozen=True):
    number: int
    revision: int  # rises each time that inputs are taken out
    inputs: int
    samples: int
    items: int  # rows of its media file
    files: dict[str, ShardFile]  # `samples`, `media` and `budget`; several shards may name one media file
    positions: tuple[int, int] | None = None  # of its first and last sample

    @property
    def name(self) -> str:
        return shard_name(self.number, self.revision)


class Manifest(Description, frozen=True, kw_only=True):
    totals: Totals
    vanished_inputs: int  # kept, though the latest build no longer found them in its sources
    outdated_inputs: int = 0  # in shards whose text was rendered under other rules than `text_rules`
    is_finished: bool = True
    # Where the next build starts. While one is unfinished, where that one started.
    next_shard: int | None = None
    next_position: int = 0
    file_hashes: dict[str, str] = msgspec.field(default_factory=dict)  # of the files beside this one
    shards: list[Shard]

    @property
    def size_bytes(self) -> int:
        return sum(file.size for file in {file for shard in self.shards for file in shard.files.values()})


def shard_name(number: int, revision: int) -> str:
    return f"{number:06}-{revision}" if revision else f"{number:06}"


def to_json(record: Struct) -> bytes:
    return msgspec.json.format(msgspec.json.encode(record), indent=1) + b"\n"


def retired_path(path: str) -> str:
    return f"{RETIRED}/{path.replace('/', '-')}"


def read_manifest(root: str) -> Manifest:
    if files.stat(f"{root}/{MANIFEST}") is None:
        if files.stat(f"{root}/{SETTINGS}") or files.stat(f"{root}/{LOCK}"):
            raise DatasetError(f"{root} is unfinished: its build is running or was stopped. Run it again to resume.")
        raise DatasetError(f"{root} is not a patchweave dataset: it has no {MANIFEST}")
    try:
        return parse_manifest(root, files.read_bytes(f"{root}/{MANIFEST}"))
    except (msgspec.DecodeError, OSError, UnicodeError) as error:
        raise DatasetError(f"cannot read {root}/{MANIFEST} ({error}); running build again rewrites it") from None


class _Header(Struct):
    format: str = ""
    format_version: int = 0


def parse_manifest(root: str, data: bytes) -> Manifest:
    """Decode dataset.json, refusing another program's, a newer format, and paths that leave the dataset."""
    header = msgspec.json.decode(data, type=_Header)
    if header.format != "patchweave":
        raise DatasetError(f"{root} is not a patchweave dataset: its {MANIFEST} is another program's")
    if not 1 <= header.format_version <= FORMAT_VERSION:
        raise DatasetError(
            f"{root} has format version {header.format_version}, which is newer than the version {FORMAT_VERSION} "
            "that this patchweave reads; upgrade patchweave"
        )
    manifest = msgspec.json.decode(data, type=Manifest)
    for shard in manifest.shards:
        is_inside = all(_SHARD_PATH.fullmatch(file.path) for file in shard.files.values())
        if sorted(shard.files) != sorted(TABLES) or not is_inside:
            raise DatasetError(f"{root}/{MANIFEST} does not give shard {shard.name} three files inside the dataset")
    if not all(re.fullmatch(r"\w[\w.-]*", name) for name in manifest.file_hashes):
        raise DatasetError(f"{root}/{MANIFEST} names a file outside the dataset")
    return manifest
