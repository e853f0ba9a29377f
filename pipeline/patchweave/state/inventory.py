"""All the inputs of a run, in a temporary database, so that the driver's memory does not grow with them."""

import itertools
import os
import pickle
import sqlite3
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, Self

import msgspec
import xxhash
from msgspec.structs import replace

from patchweave.config.settings import Settings
from patchweave.errors import PatchweaveError, Rejection, StorageError
from patchweave.executors.tasks import Task
from patchweave.executors.workers import Workers
from patchweave.samples import Media, Sample, Text, blobs_of, printable
from patchweave.sources.discover import read_sources
from patchweave.sources.listing import Listing, read_listing
from patchweave.state.units import Cut, cut_units


class Stamp(NamedTuple):
    """What identifies an input, and tells whether it has changed."""

    key: str
    fingerprint: int
    home: int  # the source that it came from
    missing_files: int


class Inventory:
    def __init__(self, settings: Settings, cost: Callable[[Sample], float]) -> None:
        self._others: Counter[str] = Counter()
        self.homes: set[int] = set()
        self.size = self.unsettled = 0
        self.seconds = 0.0
        self.has_text = self.has_conversations = False
        self._settings, self._options, self._cost = settings, settings.sources, cost
        self._last_media: object = None
        self._database = sqlite3.connect("")
        self._database.executescript("""
            PRAGMA journal_mode = OFF; PRAGMA cache_size = -16000;
            CREATE TABLE inputs (position INTEGER PRIMARY KEY, key TEXT UNIQUE, fingerprint INT, home INT, missing INT,
                                 seconds REAL, media_group INT, unsettled INT, sample BLOB);
            CREATE TABLE repeats (id TEXT PRIMARY KEY, count INT);
            CREATE TABLE done (position INTEGER PRIMARY KEY);
        """)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: object, _trace: object) -> None:
        self._database.close()
        if isinstance(error, sqlite3.OperationalError):
            raise StorageError(f"cannot keep the list of inputs ({error}); point TMPDIR at a disk with room") from None

    @property
    def other_files(self) -> dict[str, int]:
        """Files that are not media, by extension."""
        return {printable(suffix): count for suffix, count in (+self._others).most_common()}

    def refuse_empty(self) -> None:
        if not self.size:
            found = ", ".join(f"{count} {suffix}" for suffix, count in self.other_files.items())
            raise PatchweaveError(f"the sources hold no samples{f', only other files ({found})' if found else ''}")

    def read(
        self, sources: Sequence[str], pool: Workers, settle_seconds: float, on_count: Callable[[int], None]
    ) -> None:
        """Inputs with a file modified in the last `settle_seconds` are noted, but not pending."""
        self.homes.update(_hash(os.fsencode(source)) for source in sources)
        for _, sample in _listed(((0, entry) for entry in read_sources(sources, self._settings, self._others)), pool):
            home = _hash(os.fsencode(sample.source))
            ages = (time.time() - blob.modified_ns / 1e9 for blob in blobs_of(sample))
            self._add(sample, home, bool(settle_seconds) and any(abs(age) < settle_seconds for age in ages))
            if self.size % 5000 == 0:
                on_count(self.size)

    def _add(self, sample: Sample, home: int, unsettled: bool) -> None:
        media = next((part for part in sample.parts if isinstance(part, Media)), None)
        group = _hash(media.name.encode()) if media and media.blobs[0].data is None else 0
        # Media that the sample before has too costs nothing more.
        seconds = (
            1e-4 if media is not None and media == self._last_media and len(sample.parts) <= 2 else self._cost(sample)
        )
        self._last_media = media
        self.has_conversations |= bool(sample.turns)
        self.has_text = self.has_text or bool(sample.turns) or any(isinstance(part, Text) for part in sample.parts)
        missing = sum(bool(blob.problem) for blob in blobs_of(sample))
        key, stored = sample.id, sample
        while not self._database.execute(
            "INSERT OR IGNORE INTO inputs VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
            (self.size, key, _fingerprint(stored), home, missing, seconds, group, unsettled, pickle.dumps(stored)),
        ).rowcount:
            key, stored = self._repeat(sample)
        self.size += 1
        self.unsettled += unsettled
        self.seconds += seconds

    def _repeat(self, sample: Sample) -> tuple[str, Sample]:
        self._database.execute(
            "INSERT INTO repeats VALUES (?, 2) ON CONFLICT (id) DO UPDATE SET count = count + 1", (sample.id,)
        )
        (count,) = self._database.execute("SELECT count FROM repeats WHERE id = ?", (sample.id,)).fetchone()
        key = f"{sample.id}#{count}"
        if not sample.id_is_given or self._options.duplicate_ids == "rename":
            return key, replace(sample, id=key)
        first = self.sample(sample.id)
        problem = (
            f"{sample.origin}: duplicate id, first used at {first and first.origin}; --duplicate-ids rename keeps both"
        )
        return key, Sample(sample.id, sample.origin, problem=Rejection("duplicate", problem))

    def sample(self, key: str) -> Sample | None:
        row = self._database.execute("SELECT sample FROM inputs WHERE key = ?", (key,)).fetchone()
        return pickle.loads(row[0]) if row else None

    def stamp(self, key: str) -> tuple[Stamp | None, bool]:
        """The input's present stamp, and whether it is still being written."""
        query = "SELECT key, fingerprint, home, missing, unsettled FROM inputs WHERE key = ?"
        row = self._database.execute(query, (key,)).fetchone()
        return (Stamp(*row[:4]), bool(row[4])) if row else (None, False)

    def mark_done(self, keys: Iterable[str]) -> None:
        self._database.executemany("INSERT OR IGNORE INTO done SELECT position FROM inputs WHERE key = ?", zip(keys))

    def pending_cuts(self) -> list[Cut]:
        (total,) = self._database.execute(f"SELECT total(seconds) FROM {_PENDING}").fetchone()
        rows = self._database.execute(f"SELECT position, seconds, media_group FROM {_PENDING} ORDER BY position")
        return list(cut_units(rows, total, self._settings.job.shard_samples))

    def stamps(self, cut: Cut) -> list[Stamp]:
        return [Stamp(*row) for row in self._in_cut("key, fingerprint, home, missing", cut)]

    def samples(self, cut: Cut) -> tuple[Sample, ...]:
        return tuple(pickle.loads(data) for (data,) in self._in_cut("sample", cut))

    def _in_cut(self, columns: str, cut: Cut) -> sqlite3.Cursor:
        query = f"SELECT {columns} FROM {_PENDING} AND position BETWEEN ? AND ? ORDER BY position"
        return self._database.execute(query, (cut.first, cut.last))


_PENDING = "inputs WHERE NOT unsettled AND position NOT IN done"


def _listed(found: Iterable[tuple[int, Sample | Listing]], pool: Workers) -> Iterator[tuple[int, Sample]]:
    """Has workers turn listings into samples, in order."""
    for is_listing, run in itertools.groupby(found, key=lambda pair: isinstance(pair[1], Listing)):
        if not is_listing:
            yield from run  # type: ignore[misc]
            continue
        homes, listings = zip(*run, strict=True)
        pool.start(sum(listing.size_bytes for listing in listings) * 1e-7)
        results = pool.map(Task(read_listing, listing) for listing in listings)
        for home, samples in zip(homes, results, strict=True):
            yield from ((home, sample) for sample in samples)


def _fingerprint(sample: Sample) -> int:
    """Leaves out locations and line numbers, which change when a folder moves or a row is added above."""

    def content(media: Media) -> object:
        blobs = [
            (b.name, b.size, b.modified_ns, b.offset, b.inner, b.data, b.problem.message if b.problem else "")
            for b in media.blobs
        ]
        return media.kind, media.frame_rate, media.start, media.end, blobs

    parts = [part.text if isinstance(part, Text) else content(part) for part in sample.parts]
    return _hash(
        msgspec.msgpack.encode(
            (parts, sample.turns, sample.tools_json, sample.separator, sample.problem.message if sample.problem else "")
        )
    )


def _hash(data: bytes) -> int:
    return xxhash.xxh3_64_intdigest(data) >> 1  # SQLite's integers are signed
