"""Packs and the loader under real trainers, with a tiny model of SmolVLM's class."""

import itertools
import json
import os
import pickle
import subprocess
import sys

import lightning
import numpy as np
import pytest
import torch
from accelerate.utils import send_to_device
from torch.utils.data import DataLoader, default_convert
from transformers import AutoModelForImageTextToText, AutoProcessor, Trainer, TrainingArguments

import patchweave
from checkpoints import checkpoint
from patchweave.loading.pytorch import TorchLoader
from services import free_ports
from support import ROOT, built, noise, own_network, write_lines

pytestmark = pytest.mark.filterwarnings("ignore:.*(fork|worker)")
NAMES = sorted(f"chat{number}" for number in range(23))


@pytest.fixture(scope="module")
def model_folder():
    return checkpoint("idefics3")


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    folder, records = tmp_path_factory.mktemp("training"), []
    for number in range(len(NAMES)):
        picture = noise(folder / f"{number}.png", (90, 20 + 3 * number), number)
        turns = [("user", "<image>What is it?"), ("assistant", "It is red." * (1 + number % 5))]
        messages = [{"role": role, "content": content} for role, content in turns]
        records.append({"id": f"chat{number}", "messages": messages, "images": [picture.name]})
    return write_lines(folder / "chats.jsonl", records)


@pytest.fixture(scope="module")
def dataset(chats, model_folder):
    return built(chats, chats.parent / "out", model=model_folder, size=128)


def brighter(pixels, generator):
    return pixels + generator.integers(1, 256, dtype=np.uint8)


def names_in(batches):
    return sorted(name for batch in batches for row in batch.sample_ids for name in row)


def test_packs_hold_every_sample_once_and_follow_the_seed(dataset):
    packs, rows = dataset.packed(600), dataset.packed(600, pack=False)
    members = [pack.sample_ids for pack in packs]
    assert sorted(itertools.chain(*members)) == NAMES and len(packs) < len(rows) / 2
    assert members == [pack.sample_ids for pack in dataset.packed(600)]
    assert sorted(members) != sorted(pack.sample_ids for pack in dataset.packed(600, seed=1))
    assert [pack.sample_ids for pack in rows] == [[sample.id] for sample in dataset]
    batch = packs.collate([pickle.loads(pickle.dumps(packs[0])), rows[-1]])
    assert batch["input_ids"].shape == (2, packs[0].length) and batch["use_cache"] is False
    assert batch["cu_seq_lens_q"][1] == len(dataset[members[0][0]].input_ids)


def test_packs_pickle_small_and_keep_their_samples_when_the_dataset_grows(chats, model_folder, tmp_path):
    def build(records):
        source = write_lines(tmp_path / "a.jsonl", records)
        return built(source, tmp_path / "out", model=model_folder, size=64, media=chats.parent, shard_samples=1)

    records = chats.read_text().splitlines()
    packs = build(records[:-3]).split(0.2)[0].packed(600)
    saved = pickle.dumps(packs)
    assert len(saved) < 2000
    build(records)
    assert [pack.sample_ids for pack in pickle.loads(saved)] == [pack.sample_ids for pack in packs]
    build([record.replace("red", "blue") for record in records])
    with pytest.raises(patchweave.DatasetError, match="edited or removed"):
        pickle.loads(saved)[0]


@pytest.mark.parametrize("start", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_workers_give_the_same_batches_and_see_the_epoch(dataset, start):
    packs = dataset[:8].packed(600, transform=brighter)
    workers = {"num_workers": 2, "multiprocessing_context": start, "persistent_workers": True}
    plain, parallel = (DataLoader(packs, 2, collate_fn=packs.collate, **options) for options in ({}, workers))
    epochs = []
    for epoch in range(2):
        packs.set_epoch(epoch)
        epochs.append(list(parallel))
        for ours, expected in zip(epochs[-1], plain, strict=True):
            assert ours.sample_ids == expected.sample_ids and torch.equal(
                ours["pixel_values"], expected["pixel_values"]
            )
    assert not torch.equal(epochs[0][0]["pixel_values"], epochs[1][0]["pixel_values"])


def test_features_pass_through_a_data_loader_into_the_model(chats, dataset, model_folder, tmp_path):
    source = write_lines(tmp_path / "a.jsonl", chats.read_text().splitlines()[:3])
    features = built(source, tmp_path / "out", model=model_folder, size=128, store="features", media=chats.parent)
    model, packs, pixels = (
        AutoModelForImageTextToText.from_pretrained(model_folder),
        features.packed(),
        dataset[:3].packed(),
    )
    (batch,) = DataLoader(packs, collate_fn=packs.collate, num_workers=1)
    # This copies and updates each mapping as pinning memory does, which needs a GPU.
    loss = model(**send_to_device(default_convert(batch), "cpu")).loss
    assert loss.item() == pytest.approx(model(**pixels.collate(list(pixels))).loss.item(), rel=2e-3)


def test_a_flip_moves_pixels_from_tile_to_tile(dataset):
    flipped = dataset[:1].packed(transform=lambda pixels, _: pixels[:, :, ::-1])[0].segments[0].media[0].view_pixels()
    left, right, overview = (view[:, :, ::-1] for view in dataset[0].media[0].view_pixels())
    assert np.array_equal(flipped, [right, left, overview])


def test_show_and_the_report_draw_the_tiles(dataset):
    page = dataset[0]._repr_html_()
    assert "1x2 tiles of 4x4 patches and 1 whole view" in page and page.count("data:image/jpeg") == 2
    assert 'class="frame tiled" style="--rows: 1; --columns: 2"' in page


def test_many_tiles_do_not_crowd_out_the_answer(chats, model_folder, tmp_path):
    turns = [{"role": "user", "content": "<image>" * 5}, {"role": "assistant", "content": "Answer"}]
    source = write_lines(tmp_path / "a.jsonl", [{"messages": turns, "images": ["22.png"] * 5}])
    page = built(source, tmp_path / "out", model=model_folder, media=chats.parent)[0]._repr_html_()
    assert "3x3 tiles" in page and page.count("more positions of this item") == 5 and "text c5 loss" in page


@pytest.mark.parametrize("transform", [None, brighter])
def test_trainer_trains_evaluates_and_resumes_to_the_same_weights(dataset, model_folder, transform, tmp_path):
    packs, held, seen = dataset[:18].packed(600, transform=transform), dataset[18:].packed(600), []

    def train(name, **resume):
        def collate(rows):
            seen.extend(name for pack in rows for name in pack.sample_ids)
            return packs.collate(rows)

        settings = {"num_train_epochs": 2, "per_device_train_batch_size": 2, "learning_rate": 1e-3, "use_cpu": True}
        arguments = TrainingArguments(tmp_path / name, save_steps=1, logging_steps=1, **settings)
        model = AutoModelForImageTextToText.from_pretrained(model_folder)
        callbacks = [packs.epoch_callback()] if transform else []
        trainer = Trainer(model, arguments, collate, packs, held, callbacks=callbacks)
        trainer.train(**resume)
        return trainer

    unbroken = train("a")
    assert sorted(seen[:18]) == sorted(seen[18:]) == sorted(sample.id for sample in dataset[:18])
    losses = [entry["loss"] for entry in unbroken.state.log_history if "loss" in entry]
    assert np.isfinite(losses).all() and losses[-1] < losses[0] and 0 < unbroken.evaluate()["eval_loss"] < losses[0]
    packs.set_epoch(0)
    resumed = train("b", resume_from_checkpoint=str(tmp_path / f"a/checkpoint-{len(losses) // 2 + 1}"))
    torch.testing.assert_close(resumed.model.state_dict(), unbroken.model.state_dict(), rtol=0, atol=0)


def test_lightning_gets_every_sample_in_each_of_four_epochs(dataset, model_folder):
    epochs = [[] for _ in range(4)]

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = AutoModelForImageTextToText.from_pretrained(model_folder).train()

        def on_before_batch_transfer(self, batch, index):
            epochs[self.current_epoch].append(batch)
            return batch

        def training_step(self, batch):
            loss = self.model(**batch).loss
            assert loss.isfinite()
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1e-3)

    loader = TorchLoader(patchweave.Loader(dataset, 2, context=600, pack=True, preset="model"))
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    lightning.Trainer(max_epochs=4, accelerator="cpu", **quiet).fit(Module(), loader)
    assert list(map(names_in, epochs)) == [NAMES] * 4


def torchrun(*arguments):
    """Two ranks, in a network of their own, since torchrun listens on every interface that it has."""
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [*own_network(), *launcher, f"--master-port={free_ports(1)[0]}", *map(str, arguments)]
    return subprocess.check_output(command, text=True, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, timeout=600)


RANKS_PROGRAM = """
import json, os, sys, torch, transformers, patchweave
from patchweave.loading.pytorch import TorchLoader

loader = TorchLoader(patchweave.Loader(sys.argv[1], 11, context=400, preset="model"), num_workers=1)
torch.distributed.init_process_group("gloo")
rank = os.environ.pop("RANK")
model = transformers.AutoModelForImageTextToText.from_pretrained(sys.argv[2])
model, steps = torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True), []
for epoch in range(2):
    for batch in loader:
        (loss := model(**batch).loss).backward()
        steps.append([epoch, loss.item(), batch.sample_ids, batch.is_repeat.tolist()])
assert all(value.grad.isfinite().all() for value in model.parameters() if value.grad is not None)
with open(f"{sys.argv[3]}/{rank}.json", "w") as file:
    json.dump(steps, file)
"""


@pytest.mark.slow
def test_two_ranks_with_nothing_passed_share_each_epoch(dataset, model_folder, tmp_path):
    (tmp_path / "ranks.py").write_text(RANKS_PROGRAM)
    torchrun(tmp_path / "ranks.py", dataset.root, model_folder, tmp_path)
    steps = [step for rank in range(2) for step in json.loads((tmp_path / f"{rank}.json").read_text())]
    assert len(steps) == 8 and np.isfinite([loss for _, loss, _, _ in steps]).all()
    for epoch in range(2):
        rows = [row for own, _, ids, marks in steps if own == epoch for row in zip(ids, marks, strict=True)]
        assert sorted(name for ids, is_repeat in rows if not is_repeat for name in ids) == NAMES
        assert sum(is_repeat for _, is_repeat in rows) == 1


@pytest.mark.slow
@pytest.mark.parametrize("store", ["encoded", "features"])
def test_the_job_fine_tunes_under_torchrun(chats, model_folder, store, tmp_path):
    flags = ["--model", model_folder, "--store", store, "--size", 64, "--context", 400, "--held-out", 0.3]
    output = torchrun(ROOT / "jobs/finetune.py", chats, "-o", tmp_path, *flags, "--epochs", 2)
    assert "eval_loss" in output and "nan" not in output
    before, after = map(AutoModelForImageTextToText.from_pretrained, (model_folder, tmp_path / "model"))
    changed = {name for name, value in after.state_dict().items() if not torch.equal(value, before.state_dict()[name])}
    assert changed and not any("vision" in name for name in changed)
    assert AutoProcessor.from_pretrained(tmp_path / "model").image_processor.size["longest_edge"] == 64
