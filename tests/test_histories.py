"""Random histories of sources and builds, against a plain model of what the dataset must hold."""

import contextlib
import io
import itertools
import json
import os
import random
import shutil
import tarfile
import time
from dataclasses import dataclass, field, replace

import numpy as np
import pytest
from PIL import Image

import patchweave
from patchweave.config.settings import JobSettings, SourceSettings
from patchweave.plan.groups import first_uses, linked_groups
from patchweave.samples import Blob, Media, Sample, Text
from patchweave.state.decide import NO_PARTNER, Action, decide, note_whereabouts, spare_damaged_shards
from patchweave.state.describe import describe
from patchweave.state.ids import Ids
from patchweave.state.inputs import INPUT, Flag, id_hash, over_items, source_hash
from patchweave.state.units import cut_units
from support import SMALL_FLAGS, run, started


@dataclass(frozen=True)
class Record:
    serial: int  # which the model goes by, and the product never sees
    key: str  # empty for a table's row without an id
    picture: int
    caption: str | None
    time: int


@dataclass
class Container:
    kind: str
    name: str
    records: list[Record] = field(default_factory=list)
    keys: itertools.count = field(default_factory=itertools.count)  # every container starts at 0


class World:
    """The user's sources, and by each record's serial number the picture and caption that the dataset must have."""

    def __init__(self, seed):
        self.draws, self.numbers, self.held = random.Random(seed), itertools.count(1), {}
        self.containers = [Container(kind, f"{kind}{n}") for n, kind in enumerate(("folder", "folder", "table", "tar"))]
        for container in self.containers * 2:
            self.add(container)

    def add(self, container):
        number, key = next(self.numbers), str(next(container.keys))
        record = Record(number, key, number, f"caption {number}", number)
        if container.kind == "table":
            keyed = [other for other in container.records if other.key]
            if keyed and self.draws.random() < 0.4:  # another question about one picture
                record = replace(record, picture=self.draws.choice(keyed).picture)
            elif self.draws.random() < 0.5:
                record = replace(record, key="")
        container.records.insert(self.draws.randint(0, len(container.records)), record)

    def change(self):
        """Do what a user might between two builds."""
        if self.draws.random() < 0.15:  # alone, since what is renamed and edited at once is kept twice
            self.draws.choice(self.containers).name = f"renamed{next(self.numbers)}"
            return
        for container in self.draws.sample(self.containers, self.draws.randint(1, 3)):
            action = self.draws.choice(
                ("add", "add", "remove", "text", "media", "touch", "reorder", "uncaption", "new")
            )
            place, number = self.draws.randrange(len(container.records) or 1), next(self.numbers)
            if action == "new" and container.kind == "tar":
                container.records, container.keys = [], itertools.count()
                container.name = self.draws.choice((container.name, f"tar{number}"))
                self.add(container), self.add(container)
            elif action in ("add", "new") or not container.records:
                self.add(container)
            elif action == "remove":
                del container.records[place]
            elif action == "reorder":
                self.draws.shuffle(container.records)
            else:
                changes = {
                    "text": {"caption": f"edit {number}"},
                    # A tar's key with other media is another input.
                    "media": {"picture": number} | ({"serial": number} if container.kind == "tar" else {}),
                    "uncaption": {"caption": None},
                }.get(action, {})
                container.records[place] = replace(container.records[place], time=number, **changes)

    def expect_build(self, prune):
        live = {record.serial: record for container in self.containers for record in container.records}
        for serial, record in live.items():
            if prune or record.caption is not None or self.held.get(serial, (0, None))[1] is None:
                self.held[serial] = (record.picture, record.caption)
        self.held = {serial: content for serial, content in self.held.items() if serial in live or not prune}


def play(world, dataset, steps):
    ids = {}
    for _ in range(steps):
        prune = world.draws.random() < 0.2
        if (trouble := world.draws.random()) < 0.2:
            dataset.build_and_die(world, prune)
        elif trouble < 0.4:
            dataset.damage(world)
        found = dataset.build(world, prune)
        world.expect_build(prune)
        assert sorted(found.values(), key=str) == sorted(world.held.values(), key=str)
        names = {content: name for name, content in found.items()}
        for serial, content in world.held.items():
            if list(world.held.values()).count(content) == 1:
                assert ids.setdefault(serial, names[content]) == names[content]
        world.change()


class Rows:
    """A dataset that is only rows, which carries out what the pure function says."""

    def __init__(self):
        self.rows, self.contents, self.shards = np.zeros(0, INPUT), [], np.zeros(0, int)

    def build(self, world, prune, share=1.0):
        records = [(container, record) for container in world.containers for record in container.records]
        listed, items = describe([self.sample(*entry) for entry in records], SourceSettings())
        listed["content"] = over_items(listed, np.array([1000 + record.picture for _, record in records], np.uint64))
        sources = np.array([source_hash(container.name) for container in world.containers])
        decision = decide(listed, self.rows, JobSettings(prune=prune, force_prune=prune), sources)
        spare_damaged_shards(decision, self.rows, self.shards)
        if (self.rows["flags"][decision.built != Action.remove] & Flag.is_damaged).any() and share == 1:
            spared = np.isin(decision.built, (Action.keep, Action.vanished))
            if (self.rows["flags"][spared] & Flag.is_damaged).any():  # the user restores the file
                self.rows["flags"] &= ~np.uint16(Flag.is_damaged)
                return self.build(world, prune)
        note_whereabouts(decision, listed, self.rows)
        work = np.array([row for row in np.flatnonzero(decision.has_work) if world.draws.random() < share], int)
        partners = decision.partners[work]
        stays = (decision.built != Action.remove) | (share < 1)
        stays[partners[partners != NO_PARTNER]] = False
        listed["id"][work[partners == NO_PARTNER]] = Ids(self.rows["id"]).claim(
            listed["id"][work[partners == NO_PARTNER]]
        )[0]
        listed["id"][work[partners != NO_PARTNER]] = self.rows["id"][partners[partners != NO_PARTNER]]
        listed["flags"] |= int(Flag.has_sample)
        self.contents = [
            *itertools.compress(self.contents, stays),
            *((records[r][1].picture, records[r][1].caption) for r in work),
        ]
        self.shards = np.concatenate([self.shards[stays], self.shards.max(initial=0) + 1 + np.arange(len(work)) // 3])
        self.rows = np.concatenate([self.rows[stays], listed[work]])
        assert len(items) == len(listed) and len(set(self.rows["id"].tolist())) == len(self.rows)
        return dict(zip(self.rows["id"].tolist(), self.contents, strict=True))

    def build_and_die(self, world, prune):
        self.build(world, prune, share=0.5)

    def damage(self, world):
        self.rows["flags"][self.shards == world.draws.choice(self.shards.tolist() or [0])] |= int(Flag.is_damaged)

    @staticmethod
    def sample(container, record):
        name = picture_name(container, record)
        parts = [Media("image", name, (Blob(name, f"{container.name}/{name}", 100, record.time),))]
        parts += [Text(record.caption)] if record.caption else []
        where = {"source": container.name, "container": container.name, "container_kind": container.kind}
        return Sample(record.key or name, "", tuple(parts), key=record.key, **where)


def picture_name(container, record):
    if container.kind != "table":
        return f"{record.key}.png"
    return f"picture{record.picture}.png" if record.key else f"row{record.serial}.png"


class Files:
    """Real sources, and a dataset that the command builds from them."""

    def __init__(self, folder):
        self.sources, self.output, self.damaged = folder / "in", folder / "out", None

    def build(self, world, prune):
        summary = json.loads(run(*self.arguments(world, prune)).stdout)
        if summary["damaged"] and not summary["repaired_shards"]:  # it holds inputs that are gone
            self.damaged[0].write_bytes(self.damaged[1])
            assert json.loads(run(*self.arguments(world, prune)).stdout)["damaged"] == []
        assert patchweave.verify(self.output).problems == []
        dataset = patchweave.open(self.output)
        found = {sample.id: self.content(dataset, sample) for sample in dataset}
        assert len(found) == len(dataset)
        return found

    def build_and_die(self, world, prune):
        before = set(self.output.glob("state/receipts/*"))
        with started(*self.arguments(world, prune)) as process:
            while process.poll() is None and set(self.output.glob("state/receipts/*")) == before:
                time.sleep(0.002)
            time.sleep(world.draws.uniform(0, 0.02))

    def damage(self, world):
        tables = ("samples", "budget")  # a media file may be shared, and tests/test_rebuilding.py damages those
        if paths := sorted(path for table in tables for path in self.output.glob(f"{table}/*")):
            path = world.draws.choice(paths)
            self.damaged = (path, data := path.read_bytes())
            path.write_bytes(data[:-9] + bytes([data[-9] ^ 1]) + data[-8:])
            assert patchweave.verify(self.output).damaged_shards

    def arguments(self, world, prune):
        shutil.rmtree(self.sources, ignore_errors=True)
        sources = [self.write(container) for container in world.containers]
        flags = ("--shard-samples", 3, "--json", *["--force-prune"] * prune)
        return "build", *sources, "-o", self.output, *SMALL_FLAGS, *flags

    def write(self, container):
        folder = self.sources / container.name
        folder.mkdir(parents=True)
        files = []
        for record in container.records:
            picture = io.BytesIO()
            Image.new("RGB", (8, 8), (record.picture % 256, record.picture // 256, 0)).save(picture, "PNG")
            files.append((picture_name(container, record), picture.getvalue(), record.time))
            if record.caption and container.kind != "table":
                files.append((f"{record.key}.txt", record.caption.encode(), record.time))
        if container.kind == "tar":
            with tarfile.open(folder / "0.tar", "w") as archive:
                for name, data, _ in files:
                    member = tarfile.TarInfo(name)
                    member.size = len(data)
                    archive.addfile(member, io.BytesIO(data))
            return folder / "0.tar"
        for name, data, seconds in files:
            (folder / name).write_bytes(data)
            os.utime(folder / name, (seconds, seconds))
        if container.kind == "folder":
            return folder
        rows = (
            {"id": r.key or None, "image": picture_name(container, r), "caption": r.caption} for r in container.records
        )
        (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return folder / "rows.jsonl"

    @staticmethod
    def content(dataset, sample):
        red, green, _ = sample.media[0].pixels()[0, 0, 0].tolist()
        return red + 256 * green, dataset.tokenizer.decode(sample.input_ids[sample.token_types == 1].tolist()) or None


def test_the_pure_function_keeps_what_the_model_says():
    for seed in range(60):
        play(World(seed), Rows(), steps=25)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(int(os.environ.get("PATCHWEAVE_HISTORIES", 3))))
def test_the_command_keeps_what_the_model_says(seed, tmp_path):
    with contextlib.chdir(tmp_path):
        play(World(seed), Files(tmp_path), steps=12)


def test_ids_are_numbered_as_their_text_would_be():
    draws = random.Random(0)
    for _ in range(200):
        taken, wanted = ([draws.choice(("a", "a#2", "a#3", "a#2#2", "b", "b#1")) for _ in range(n)] for n in (2, 6))
        hashes, numbers = Ids(np.array(list(map(id_hash, taken)), np.uint64)).claim(
            np.array(list(map(id_hash, wanted)), np.uint64)
        )
        names = [f"{name}#{number}" if number else name for name, number in zip(wanted, numbers, strict=True)]
        assert len(set(names) - set(taken)) == len(wanted) and list(map(id_hash, names)) == hashes.tolist()


def test_repeats_take_the_lowest_free_numbers_over_many_claims():
    draws = random.Random(0)
    used = {f"a#{draws.randrange(2, 400)}" for _ in range(150)}
    ids = Ids(np.array(list(map(id_hash, [*used, *used])), np.uint64))
    for _ in range(20):
        wanted = draws.choices("aab", k=draws.randrange(40))
        _, numbers = ids.claim(np.array(list(map(id_hash, wanted)), np.uint64))
        for name, number in zip(wanted, numbers, strict=True):
            lowest = next(n for n in itertools.count(2) if f"{name}#{n}" not in used) if name in used else 0
            assert number == lowest
            used.add(f"{name}#{number}" if number else name)


def test_units_hold_every_input_once_and_never_part_a_shared_item():
    draws = np.random.default_rng(0)
    for _ in range(100):
        count = int(draws.integers(1, 60))
        owners = np.sort(draws.integers(0, count, count))
        stamps = draws.integers(0, 2 * count, count).astype(np.uint64)
        seconds = draws.choice([0.001, 0.05, 0.4], count)
        units = list(cut_units(seconds, linked_groups(count, owners, owners[first_uses(stamps)]), 4, is_last=True))
        unit_of = {int(row): number for number, unit in enumerate(units) for row in unit}
        assert sorted(np.concatenate(units).tolist()) == list(range(count))
        assert all(len({unit_of[owner] for owner in owners[stamps == stamp]}) == 1 for stamp in stamps)
