"""What a finished unit leaves in `state/`: its shard, and the inputs that it was made from."""

import json
import re
import zlib
from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from patchweave.errors import DatasetError
from patchweave.plan.budget import Totals
from patchweave.samples import Blob, Media
from patchweave.shards.manifest import Shard
from patchweave.storage import files

RECEIPTS = "state/receipts"


class Receipt(Struct, frozen=True):
    shard: Shard
    totals: Totals
    text_rules: int
    inputs: bytes  # an INPUT row for each row of the budget
    stored: bytes  # a STORED row for each item that the shard uses
    ids: list[str]  # of the inputs
    origins: bytes  # from `pack_origins`
    replaces: list[tuple[str, int]] = []  # the shard and row of each input that goes when this build ends

    @property
    def has_edits(self) -> bool:
        return bool(self.replaces)

    def brief(self) -> "Receipt":
        """Return this receipt without what grows with its inputs."""
        return replace(self, inputs=b"", stored=b"", ids=[], origins=b"", replaces=self.replaces[:1])


class FirstReceipt(Struct, frozen=True):
    """A receipt of release 0.1."""

    shard: Shard
    totals: Totals
    stamps: list[tuple[str, int, int, int]]  # id, fingerprint, source and number of missing files
    origins: list[Any]


def write_receipt(root: str, receipt: Receipt) -> None:
    """Record a shard as done, once its files are safely in place."""
    for file in receipt.shard.files.values():
        files.make_durable(f"{root}/{file.path}")
    files.write_bytes(root, f"{RECEIPTS}/{receipt.shard.name}.json", msgspec.json.encode(receipt))


def receipt_names(root: str) -> list[str]:
    """Return the names of the shards that have a receipt, by number and revision."""
    names = (name[:-5] for name in files.list_names(f"{root}/{RECEIPTS}") if re.fullmatch(r"\d+(-\d+)?\.json", name))
    return sorted(names, key=lambda name: tuple(map(int, name.split("-"))))


def read_receipt(root: str, name: str) -> Receipt | FirstReceipt:
    path = f"{root}/{RECEIPTS}/{name}.json"
    try:
        data = files.read_bytes(path)
        if b'"stamps":[' in data:  # msgspec cannot read the paths in it that are not UTF-8
            return msgspec.convert(json.loads(data), FirstReceipt)
        return msgspec.json.decode(data, type=Receipt)
    except (ValueError, OSError, msgspec.DecodeError) as error:
        raise lost_state(root, f"{path} cannot be read ({error})") from None


def receipt_name(shard: Shard, names: Mapping[str, Any] | set[str]) -> str:
    """Return the name of a shard's receipt. Release 0.1 left the revision out."""
    return shard.name if shard.name in names else f"{shard.number:06}"


def lost_state(root: str, what: str) -> DatasetError:
    return DatasetError(
        f"{what}, so there is no telling what was built from what. The dataset is untouched and still opens. Restore "
        f"its state folder, or build into a new folder with --reuse {root}, which decodes nothing again."
    )


def pack_origins(origins: Mapping[int, Media]) -> bytes:
    """Encode where the bytes of each media row came from, for the report. Only this JSON takes any file name."""
    bare = {row: replace(m, blobs=tuple(replace(b, data=None) for b in m.blobs)) for row, m in origins.items()}
    return zlib.compress(json.dumps(msgspec.to_builtins(bare)).encode(), level=1)  # the paths are much alike


def origins_of(receipt: Receipt | FirstReceipt) -> dict[int, Media]:
    if isinstance(receipt, Receipt):
        return msgspec.convert(json.loads(zlib.decompress(receipt.origins)), dict[int, Media], str_keys=True)
    return {
        row: Media(kind, name, msgspec.convert([blob[:6] for blob in blobs], tuple[Blob, ...]), *span)
        for row, (_, kind, name, blobs, *span) in enumerate(receipt.origins)
    }


def origin_of_item(root: str, shard: Shard, row: int) -> Media | None:
    """Return where an item's bytes came from, if the state still knows."""
    receipt = read_receipt(root, receipt_name(shard, set(receipt_names(root))))
    return origins_of(receipt).get(row) if receipt.shard.files == shard.files else None
