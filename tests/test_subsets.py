import itertools
import pickle

import numpy as np
import pyarrow.compute as pc
import pytest
from hypothesis import given
from hypothesis import strategies as st

import patchweave
from patchweave.loading.splitting import HELD, NEITHER, TRAIN, choose_sides
from support import CASES, SMALL, built, flat, write_lines


def ids(dataset):
    return [sample.id for sample in dataset]


def record(folder, name, pictures, words=1, **fields):
    for number in pictures:
        if not (folder / f"{number}.png").exists():
            flat(folder / f"{number}.png", (number, 0, 0))
    return {"id": name, "parts": [*({"image": f"{n}.png"} for n in pictures), {"text": " word" * words}], **fields}


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    """Three records a picture, far apart in the source, and a few that are rejected or have only text."""
    folder = tmp_path_factory.mktemp("subsets")
    records = [record(folder, f"s{n}", [n % 30] * (n < 90), 1 + n % 3, quality=n % 10) for n in range(100)]
    records.insert(7, {"id": "lost", "parts": [{"image": "absent.png"}], "quality": 9})
    return built(write_lines(folder / "a.jsonl", records), folder / "out", **SMALL, keep="quality", shard_samples=16)


def test_samples_come_in_the_order_of_their_source_with_their_kept_fields(dataset):
    assert [(sample.id, sample.meta) for sample in dataset] == [(f"s{n}", {"quality": n % 10}) for n in range(100)]
    (batch,) = patchweave.Loader(dataset, 100, context=16, shuffle=False)
    assert list(itertools.chain(*batch["sample_ids"])) == ids(dataset)


def test_slices_and_selections_are_datasets_again(dataset):
    assert ids(dataset[10:50:20]) == ["s10", "s30"] and ids(dataset[-3:][::-1][:2]) == ["s99", "s98"]
    assert ids(dataset[10:].select([3, 1, -1, 1])) == ["s13", "s11", "s99", "s11"] and ids(dataset.select([])) == []
    subset = dataset.select(range(20, 30))
    assert subset["s22"].index == 2 and sorted(subset.budget()["id"].to_pylist()) == ids(subset)
    assert np.shares_memory(subset[0].input_ids, dataset[20].input_ids)
    assert ids(pickle.loads(pickle.dumps(subset))) == ids(subset)
    (batch,) = patchweave.Loader([subset, dataset[:2]], 12, context=16)
    assert sorted(itertools.chain(*batch["sample_ids"])) == ["s0", "s1", *ids(subset)]
    with pytest.raises(IndexError, match="index 10 "):
        subset.select([10])
    with pytest.raises(patchweave.UsageError, match="mask"):
        subset.select([True, False])


def test_membership_goes_by_id(dataset):
    assert "s5" in dataset and dataset[5] in dataset[:6] and "s5" not in dataset[:5]
    assert not any(key in dataset for key in ("lost", "s", 5, "\udcff"))


def test_a_filter_sees_kept_columns_and_budget_columns(dataset):
    assert ids(dataset.filter(pc.field("quality") >= 8)) == [f"s{n}" for n in range(100) if n % 10 >= 8]
    both = dataset[::-1].filter((pc.field("quality") == 9) & (pc.field("text_tokens") == 3) & (pc.field("images") > 0))
    assert ids(both) == ["s89", "s59", "s29"]
    assert ids(dataset.filter(pc.field("id").isin(["s3", "lost"]))) == ["s3"]
    with pytest.raises(patchweave.UsageError, match=r"qualty.*columns are quality, id"):
        dataset.filter(pc.field("qualty") > 1)


def test_a_split_keeps_a_pictures_samples_together(dataset):
    splits = [dataset.split(0.3, seed) for seed in range(20)]
    for train, held in splits:
        assert sorted(ids(train) + ids(held)) == sorted(ids(dataset)) and train.left_out == 0
        assert not {item.source for s in train for item in s.media} & {item.source for s in held for item in s.media}
    assert np.mean([len(held) for _, held in splits]) == pytest.approx(30, abs=5)
    assert np.mean(["s95" in held for _, held in splits]) == pytest.approx(0.3, abs=0.25)
    assert len({tuple(ids(held)) for _, held in splits}) == 20
    assert all(len(side) > 5 for side in splits[0][0].split(0.3, seed=0))


def test_a_split_keeps_an_inputs_parts_together(tmp_path):
    records = [record(tmp_path, f"d{n}", range(3 * n, 3 * n + 3)) for n in range(12)]
    whole = built(write_lines(tmp_path / "a.jsonl", records), tmp_path / "out", **SMALL, overflow="split", max_items=1)
    train, held = ({name.split("@")[0] for name in ids(side)} for side in whole.split(0.5))
    assert len(whole) == 36 and train and held and not train & held


def test_sides_hold_when_the_dataset_grows(tmp_path, caplog):
    records = [record(tmp_path, f"{n}", [n]) for n in range(20)]
    train, held = map(ids, built(write_lines(tmp_path / "a.jsonl", records), tmp_path / "out", **SMALL).split(0.5))
    kept, out = int(train[0]), int(held[0])
    added = {"both": [kept, out], "train": [50, kept], "held": [out, 51], "held too": [51]}
    records += [record(tmp_path, name, pictures) for name, pictures in added.items()]
    sides = built(write_lines(tmp_path / "a.jsonl", records), tmp_path / "out", **SMALL).split(0.5)
    assert list(map(ids, sides)) == [[*train, "train"], [*held, "held", "held too"]]
    assert sides[0].left_out == 1 and "1 sample(s) join" in caplog.text


def test_a_dataset_without_content_hashes_splits_by_file_names():
    old = patchweave.open(CASES / "format-1/patches")
    helds = [old.split(0.5, seed)[1] for seed in range(30)]
    assert 0 < sum(map(len, helds)) < 30 * len(old) and len({len(held) for held in helds}) > 1


@given(st.lists(st.lists(st.lists(st.integers(0, 25), min_size=1, max_size=3), max_size=8), min_size=1, max_size=5))
def test_no_item_is_on_both_sides_and_later_shards_move_nothing(shards):
    def sides_of(shards):
        inputs = list(itertools.chain(*shards))
        owners = np.repeat(np.arange(len(inputs)), np.int64(list(map(len, inputs))))
        keys = np.uint64(list(itertools.chain(*inputs)))
        return choose_sides(owners, keys, np.cumsum([0, *map(len, shards)]), 0.5, 7).tolist()

    placed = list(zip(itertools.chain(*shards), sides_of(shards), strict=True))
    train, held = ({key for keys, own in placed if own == side for key in keys} for side in (TRAIN, HELD))
    assert not train & held and NEITHER not in sides_of(shards[:1])
    assert all(set(keys) & train and set(keys) & held for keys, side in placed if side not in (TRAIN, HELD))
    assert sides_of(shards)[: sum(map(len, shards[:-1]))] == sides_of(shards[:-1])
