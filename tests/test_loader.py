import itertools
import json
import multiprocessing
import pickle
import random
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import patchweave
from patchweave.loading.order import Source, plan_epoch
from patchweave.loading.packing import pack
from patchweave.loading.pytorch import TorchLoader
from patchweave.loading.recipe import Recipe
from patchweave.loading.windows import choose_window
from support import SMALL, built, flat, noise, write_lines


def documents(folder, name, count, words):
    draws = random.Random(name)
    for index in range(6):
        noise(folder / f"{index}.png", (40, 30), index)

    def parts():
        for _ in range(draws.randint(0, 3)):
            yield {"text": " word" * draws.randint(1, words)}
            yield {"image": f"{draws.randrange(6)}.png"}
        yield {"text": "end"}

    manifest = write_lines(
        folder / "a.jsonl", [{"id": f"{name}{index}", "parts": list(parts())} for index in range(count)]
    )
    return built(manifest, folder / "out", **SMALL, shard_samples=16)


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return documents(tmp_path_factory.mktemp("a"), "a", 101, 9)


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return documents(tmp_path_factory.mktemp("b"), "b", 40, 2)


def ids_of(batches):
    """The ids in each row, without repeats."""
    rows = (pair for batch in batches for pair in zip(batch["sample_ids"], batch["is_repeat"], strict=True))
    return [[] if is_repeat else row for row, is_repeat in rows]


def assert_same(batches, expected):
    for ours, theirs in zip(batches, expected, strict=True):
        assert ours.keys() == theirs.keys() and ours["sample_ids"] == theirs["sample_ids"]
        assert all(np.array_equal(ours[name], theirs[name]) for name in ours if name != "sample_ids")


@pytest.mark.parametrize("packs", [False, True])
def test_every_sample_comes_once_and_every_rank_takes_as_many_steps(dataset, packs):
    ranks = [list(patchweave.Loader(dataset, 4, context=64, pack=packs, rank=rank, world_size=3)) for rank in range(3)]
    assert len({len(batches) for batches in ranks}) == 1
    assert sorted(name for batches in ranks for row in ids_of(batches) for name in row) == sorted(s.id for s in dataset)
    assert ids_of(itertools.chain(*zip(*ranks, strict=True))) == ids_of(
        patchweave.Loader(dataset, 12, context=64, pack=packs)
    )


def test_order_follows_seed_and_epoch(dataset):
    loader = patchweave.Loader(dataset, context=64)
    first, second = ids_of(loader), ids_of(loader)
    assert first == ids_of(patchweave.Loader(dataset.root, context=64, prefetch=0)) != second
    assert ids_of(patchweave.Loader(dataset, context=64, seed=1)) not in (first, second)


def test_a_packed_row_is_its_samples_side_by_side(dataset):
    for batch in patchweave.Loader(dataset, 4, context=100, pack=True, max_items=4):
        patches, edges = [], [0]
        for row, names in enumerate(batch["sample_ids"]):
            start = items = 0
            for segment, sample in enumerate(map(dataset.__getitem__, names), 1):
                span = (row, slice(start, start := start + len(sample.input_ids)))
                assert np.array_equal(batch["input_ids"][span], sample.input_ids)
                assert np.array_equal(batch["labels"][span], np.where(sample.loss_mask, sample.input_ids, -100))
                assert np.array_equal(batch["position_ids"][span], np.arange(len(sample.input_ids)))
                assert np.array_equal(
                    batch["attachment"][span], np.where(sample.attachment, sample.attachment + items, 0)
                )
                assert (batch["segment_ids"][span] == segment).all()
                patches += [item.tokens for item in sample.media]
                items, edges = items + len(sample.media), [*edges, row * 100 + start]
            assert items <= 4 and not (
                batch["segment_ids"][row, start:].any() or batch["attachment"][row, start:].any()
            )
            assert (batch["labels"][row, start:] == -100).all()
            edges += [(row + 1) * 100] * (start < 100)
        assert all(batch[name].tolist() == edges for name in ("cu_seqlens", "cu_seq_lens_q", "cu_seq_lens_k"))
        assert batch["max_length_q"] == batch["max_length_k"] == max(np.diff(edges))
        assert all(
            np.array_equal(a, b)
            for a, b in zip(np.split(batch["patches"], batch["item_offsets"][1:])[:-1], patches, strict=True)
        )


def test_resuming_is_exact_also_on_other_ranks(dataset):
    recipe = {"context": 24, "pack": True, "window": True, "max_items": 2, "next_image_probability": 0.5}
    unbroken = patchweave.Loader(dataset, 4, **recipe)
    expected = [*unbroken, *unbroken]
    stopped = patchweave.Loader(dataset, 2, **recipe, rank=1, world_size=2)
    list(itertools.islice(stopped, 5))
    state = json.dumps(stopped.state_dict())
    resumed = patchweave.Loader(dataset, 4, **recipe)
    resumed.load_state_dict(json.loads(state))
    assert_same([*resumed, *resumed], expected[5:])
    assert len(state) < 500
    with pytest.raises(ValueError, match="global_batch_size 4"):
        patchweave.Loader(dataset, 8, **recipe).load_state_dict(json.loads(state))


def test_a_long_sample_is_an_error_unless_windows_are_chosen(dataset):
    with pytest.raises(ValueError, match=r"context=20.*'a\d+'.*window=True"):
        patchweave.Loader(dataset, context=20)
    loader = patchweave.Loader(dataset, 101, context=20, window=True, max_items=1, shuffle=False)
    (first,), (second,) = loader, loader
    assert not np.array_equal(first["input_ids"], second["input_ids"])
    tag = dataset.manifest.control_ids["tag"]
    for row, sample in enumerate(dataset):
        ids = first["input_ids"][row][first["segment_ids"][row] > 0]
        assert (
            len(ids)
            and ids.astype(np.int32).tobytes() in sample.input_ids.tobytes()
            and first["labels"][row, 0] == -100
        )
        assert (
            (ids == tag).sum() == (first["item_rows"] == row).sum() == (first["token_types"][row] == 2).sum() / 4 <= 1
        )
        assert np.array_equal(first["attachment"][row, : len(ids)], np.cumsum(ids == tag))


def test_attachment_goes_to_the_next_image_at_the_given_rate(dataset):
    loader = patchweave.Loader(dataset, 101, context=64, next_image_probability=0.3)
    starts = [batch["attachment"][np.unique(batch["item_rows"]), 0] for _ in range(10) for batch in loader]
    assert np.concatenate(starts).mean() == pytest.approx(0.3, abs=0.05)


def test_mixing_by_sample_share_and_by_token_share(dataset, other):
    loader = patchweave.Loader([dataset, other], context=64, weights=[1, 2])
    epochs = [[name for row in ids_of(loader) for name in row] for _ in range(3)]
    assert (
        Counter(name[0] for name in epochs[0]) == {"a": 47, "b": 94}
        and Counter(name[0] for name in epochs[0][:30])["a"] == 10
    )
    assert len({name for epoch in epochs for name in epoch}) == 141  # the larger one is not started afresh each epoch

    lengths, tokens = {s.id: len(s.input_ids) for s in (*dataset, *other)}, Counter()
    for name in itertools.chain(
        *ids_of(patchweave.Loader([dataset, other], context=64, pack=True, weights=[0.7, 0.3], mix="tokens"))
    ):
        tokens[name[0]] += lengths[name]
    assert abs(tokens["a"] - 0.7 * tokens.total()) <= max(lengths.values())


def test_flamingos_mixture_takes_a_batch_from_each_and_resumes(dataset, other):
    def mixture():
        return patchweave.Mixture(
            [patchweave.Loader(dataset, 8, context=64), patchweave.Loader(other, 16, context=48)], [1.0, 0.2]
        )

    expected, stopped, resumed = list(itertools.islice(mixture(), 8)), mixture(), mixture()
    assert all([(w, b["sample_ids"][0][0][0]) for w, b in step] == [(1.0, "a"), (0.2, "b")] for step in expected)
    list(itertools.islice(stopped, 3))
    resumed.load_state_dict(stopped.state_dict())
    assert_same(
        [batch for step in itertools.islice(resumed, 5) for _, batch in step],
        [batch for step in expected[3:] for _, batch in step],
    )


@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
@pytest.mark.parametrize("workers", [0, 2])
def test_torch_workers_change_neither_the_batches_nor_the_state(dataset, workers):
    expected = list(patchweave.Loader(dataset, context=64, pack=True))
    loader = TorchLoader(pickle.loads(pickle.dumps(patchweave.Loader(dataset, context=64, pack=True))), workers)
    assert_same(list(itertools.islice(loader, 2)), expected[:2])
    assert loader.state_dict()["step"] == 2
    assert_same(list(loader), expected[2:])


@given(
    st.lists(st.tuples(st.integers(1, 50), st.integers(0, 3)), min_size=1),
    st.integers(0, 6).map(lambda cap: cap and cap + 2),
)
def test_packing_places_everything_once_within_both_limits(samples, cap):
    lengths, items = np.array(samples).T
    members, sizes = pack(lengths, 50, items, cap)
    assert sorted(members) == list(range(len(samples)))
    for row in np.split(members, np.cumsum(sizes)[:-1]):
        assert 0 < lengths[row].sum() <= 50 and items[row].sum() <= (cap or 999)


@pytest.mark.parametrize("sigma", [0.25, 0.5, 1, 1.5])
def test_packed_rows_are_99_percent_full(sigma):
    lengths = (
        np.random.default_rng(0)
        .lognormal(np.log(4096 / 5) - sigma**2 / 2, sigma, 100_000)
        .clip(1, 4096)
        .astype(np.int64)
    )
    source = Source(np.arange(len(lengths)), lengths, np.ones_like(lengths), np.zeros_like(lengths), None)
    assert lengths.sum() / 4096 / plan_epoch([source], Recipe(4096, pack=True), 0).rows >= 0.99


@pytest.mark.parametrize("names_epochs", [False, True])
@pytest.mark.parametrize("packs", [False, True])
def test_a_loop_that_takes_exactly_the_length_gets_whole_epochs(dataset, packs, names_epochs):
    loader = patchweave.Loader(dataset, 1, context=50, pack=packs, max_items=3, prefetch=0)
    steps, orders = len(loader), set()
    for epoch in range(8):
        if names_epochs:
            loader.set_epoch(epoch)
        assert len(loader) == steps
        names = tuple(itertools.chain(*ids_of(itertools.islice(loader, steps))))
        assert sorted(names) == sorted(sample.id for sample in dataset) and loader.epoch == epoch
        orders.add(names)
    assert len(orders) == 8


def test_a_state_saved_at_the_last_batch_repeats_nothing(dataset):
    stopped, plain, named = (patchweave.Loader(dataset, 16, context=64) for _ in range(3))
    list(itertools.islice(stopped, len(stopped)))
    plain.load_state_dict(stopped.state_dict()), named.load_state_dict(stopped.state_dict())
    named.set_epoch(0)
    assert list(named) == [] and ids_of(named) == ids_of(plain) == ids_of(stopped) != []


def test_the_rank_comes_from_the_environment_unless_it_is_given(dataset, monkeypatch):
    def first(**ranks):
        return next(iter(patchweave.Loader(dataset, 2, context=64, **ranks)))["sample_ids"]

    alone, second, made_before = first(), first(rank=1, world_size=2), patchweave.Loader(dataset, 2, context=64)
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(patchweave.UsageError, match="RANK is not set"):
        first()
    monkeypatch.setenv("RANK", "1")
    assert first() == next(iter(made_before))["sample_ids"] == second != alone
    assert first(world_size=1) == first(rank=0) == alone


def test_a_rank_with_nothing_left_gets_one_marked_repeat(dataset):
    ranks = [list(patchweave.Loader(dataset, 4, context=64, rank=rank, world_size=4)) for rank in range(4)]
    assert all((batch["labels"] != -100).any() for batches in ranks for batch in batches)
    assert [sum(batch["is_repeat"].sum() for batch in batches) for batches in ranks] == [0, 0, 1, 1]
    assert [len(row) for row in ranks[3][-1]["sample_ids"]] == ranks[3][-1]["is_repeat"].tolist() == [1, 0, 0, 0]


@pytest.mark.parametrize("subset", [lambda whole: whole, lambda whole: whole.split(0.3)[0]], ids=["whole", "split"])
def test_a_state_finishes_its_epoch_after_growth_and_refuses_other_pictures(subset, tmp_path):
    def loader(pictures, **state):
        for number, colour in pictures.items():
            flat(tmp_path / f"in/{number}.png", (number, colour, 0))
        made = patchweave.Loader(subset(built(tmp_path / "in", tmp_path / "out", **SMALL)), 2, context=16)
        return made.load_state_dict(state) or made if state else made

    stopped = loader(dict.fromkeys(range(20), 0))
    list(itertools.islice(stopped, 3))
    state = stopped.state_dict()
    resumed = loader(dict.fromkeys(range(20, 30), 0), **state)
    assert resumed.state_dict() == state and ids_of(resumed) == ids_of(stopped)
    grown = sorted(sample.id for sample in subset(patchweave.open(tmp_path / "out")))
    assert sorted(itertools.chain(*ids_of(resumed))) == grown and len(grown) > len(stopped.datasets[0])
    with pytest.raises(patchweave.UsageError, match="out have changed"):
        loader(dict.fromkeys(range(20), 200), **state)


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(1, 3)), max_size=6), st.integers(3, 50), st.integers(0, 3))
def test_windows_stay_within_both_limits_and_reach_every_item(parts, context, max_items):
    stops = list(itertools.accumulate(map(sum, parts)))
    starts, seen = [stop - size for stop, (_, size) in zip(stops, parts, strict=True)], set()
    for draw in range(300):
        span, shown = choose_window(max([0, *stops]) + 1, starts, stops, context, max_items or None, draw)
        inside = [n for n in range(len(parts)) if starts[n] < span.stop and stops[n] > span.start]
        assert inside == list(range(len(parts)))[shown] and len(inside) <= (max_items or 6)
        assert 0 < span.stop - span.start <= context
        assert all(span.start <= starts[n] and stops[n] <= span.stop for n in inside)
        seen.update(inside)
    assert seen == set(range(len(parts))) or context < 7


@pytest.mark.filterwarnings("ignore:.*fork")
def test_an_iterator_goes_on_in_a_forked_process(dataset):
    expected, batches = ids_of(patchweave.Loader(dataset, context=64)), iter(patchweave.Loader(dataset, context=64))
    next(batches)
    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.get_context("fork").Process(target=lambda: theirs.send(ids_of(batches)), daemon=True)
    child.start()
    assert ours.poll(30) and ours.recv() == ids_of(batches) == expected[8:]
    child.join()


def test_a_transform_is_seeded_by_seed_epoch_and_sample(dataset):
    def shifts(loader):
        (batch,) = loader
        names = [batch["sample_ids"][row][0] for row in batch["item_rows"]]
        changed = np.split(batch["patches"], batch["item_offsets"][1:-1])
        return {
            (name, number): np.unique(patches - dataset[name].media[number - 1].tokens).item()
            for name, number, patches in zip(names, batch["item_numbers"], changed, strict=True)
        }

    def loader(**settings):
        add = lambda pixels, generator: pixels + generator.integers(256, dtype=np.uint8)  # noqa: E731
        return patchweave.Loader(dataset[:20], 20, context=64, transform=add, **settings)

    first, second = shifts(twice := loader()), shifts(twice)
    assert first == shifts(loader(shuffle=False)) and len(set(first.values())) > len(first) / 2
    assert second != first != shifts(loader(seed=1))
    with pytest.raises(patchweave.UsageError, match=r"\(1, 32, 32, 3\).*\(1, 16, 32, 3\)"):
        list(patchweave.Loader(dataset, context=64, transform=lambda pixels, _: pixels[:, :16]))
