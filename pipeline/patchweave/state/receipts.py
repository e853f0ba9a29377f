"""What a finished unit leaves in `state/`: its shard, and the inputs that it was made from."""

import json
import re
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from patchweave.errors import DatasetError
from patchweave.plan.budget import Totals
from patchweave.samples import Media
from patchweave.shards.manifest import Shard
from patchweave.storage import files


class Receipt(Struct, frozen=True):
    """A shard whose inputs have all been taken out keeps its receipt, so that its number is not used again."""

    shard: Shard
    totals: Totals
    needs_retry: list[bool] = msgspec.field(name="flawed")
    stamps: list[tuple[str, int, int, int]]
    origins: list[Any]


def origin_of(media: Media) -> Media:
    return replace(media, blobs=tuple(replace(blob, data=None if blob.location else blob.data) for blob in media.blobs))


def write_receipt(root: str, receipt: Receipt) -> None:
    """Record a shard as done, once its files are safely in place."""
    for file in receipt.shard.files.values():
        files.make_durable(f"{root}/{file.path}")
    # The standard library's JSON, because it can write paths that are not UTF-8.
    data = json.dumps(msgspec.to_builtins(receipt), separators=(",", ":")).encode()
    files.write_bytes(root, _name(receipt.shard.number), data)


def receipt_numbers(root: str) -> list[int]:
    names = files.list_names(f"{root}/state/receipts")
    return sorted(int(name[:-5]) for name in names if re.fullmatch(r"\d+\.json", name))


def read_receipt(root: str, number: int) -> Receipt:
    try:
        return msgspec.convert(json.loads(files.read_bytes(f"{root}/{_name(number)}")), Receipt)
    except (ValueError, OSError) as error:
        raise DatasetError(
            f"cannot read {root}/{_name(number)} ({error}); delete it, and build redoes that shard"
        ) from None


def _name(number: int) -> str:
    return f"state/receipts/{number:06}.json"
