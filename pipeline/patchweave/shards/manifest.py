"""dataset.json, the one file that says which shards make up a dataset. docs/format.md is the specification."""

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
UNFINISHED = "state/unfinished"  # holds the number of the first shard that the running build adds
DAMAGED = "state/damaged.json"  # shard numbers, from verify to the next build

_SHARD_PATH = re.compile(r"\w+/[\w-]+\.\w+")


class ShardFile(Struct, frozen=True):
    path: str
    size: int
    xxh3_128: str

    def matches(self, local_path: str) -> bool:
        digest = xxhash.xxh3_128()
        with open(local_path, "rb") as file:
            while chunk := file.read(2**20):
                digest.update(chunk)
            return (file.tell(), digest.hexdigest()) == (self.size, self.xxh3_128)


class Shard(Struct, frozen=True):
    number: int
    revision: int  # rises each time that inputs are taken out
    inputs: int
    samples: int
    items: int
    files: dict[str, ShardFile]  # `samples`, `media` and `budget`

    @property
    def name(self) -> str:
        return shard_name(self.number, self.revision)


class Manifest(Description, frozen=True, kw_only=True):
    totals: Totals
    vanished_inputs: int  # kept, though the latest build no longer found them in its sources
    shards: list[Shard]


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
        data = files.read_bytes(f"{root}/{MANIFEST}")
        refuse_other_format(root, data)
        manifest = msgspec.json.decode(data, type=Manifest)
    except (msgspec.DecodeError, OSError, UnicodeError) as error:
        raise DatasetError(f"cannot read {root}/{MANIFEST} ({error}); running build again rewrites it") from None
    for shard in manifest.shards:
        if sorted(shard.files) != sorted(TABLES) or any(
            not _SHARD_PATH.fullmatch(f.path) for f in shard.files.values()
        ):
            raise DatasetError(f"{root}/{MANIFEST} does not give shard {shard.name} three files inside the dataset")
    return manifest


class _Header(Struct):
    format: str = ""
    format_version: int = 0


def refuse_other_format(root: str, data: bytes) -> None:
    header = msgspec.json.decode(data, type=_Header)
    if header.format != "patchweave":
        raise DatasetError(f"{root} is not a patchweave dataset: its {MANIFEST} is another program's")
    if header.format_version != FORMAT_VERSION:
        raise DatasetError(
            f"{root} has format version {header.format_version}, which is newer than the version {FORMAT_VERSION} "
            "that this patchweave reads; upgrade patchweave"
        )
