import os
import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM

import flamingo_shapes
import patchweave
import train_flamingo
from patchweave.loading.pytorch import to_torch
from services import free_ports
from support import ROOT, own_network


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    return flamingo_shapes.build_documents(tmp_path_factory.mktemp("shapes"), 10, 0)


@torch.no_grad()
def test_at_step_0_it_is_its_language_model(shapes):
    loader = patchweave.Loader(shapes, 1, context=40, pack=True)
    model = train_flamingo.Flamingo("distilbert/distilgpt2", 768, loader.manifest.vocab_size)
    batch = to_torch(next(iter(loader)))
    second = batch["segment_ids"] == 2
    expected = model.language(inputs_embeds=model.embed(batch["input_ids"][second][None])).logits[0]
    torch.testing.assert_close(model(batch, second)[:, :50257], expected, atol=1e-3, rtol=1e-4)


@pytest.mark.slow
def test_it_learns_colours_through_the_attachment(tmp_path):
    result = flamingo_shapes.run(tmp_path, steps=90, documents=720)
    assert result["right"] >= 0.9 and result["shuffled"] < 0.3


@pytest.mark.slow
def test_two_ranks_resumed_as_one_train_as_an_unbroken_run(shapes, tmp_path):
    AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")  # fills the cache
    offline = {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}  # torchrun listens on every interface that it has

    def losses(launcher, checkpoint, steps):
        arguments = [shapes, shapes, "--loss-weights", 1, 0.2, "--context", 16, "--batch-size", 4, "--steps", steps]
        command = [
            *own_network(),
            *launcher,
            ROOT / "jobs/train_flamingo.py",
            *arguments,
            "--checkpoint",
            tmp_path / checkpoint,
        ]
        output = subprocess.check_output(list(map(str, command)), text=True, env=os.environ | offline)
        return [float(line.split()[-1]) for line in output.splitlines() if line.startswith("step")]

    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={free_ports(1)[0]}",
    ]
    broken = losses(torchrun, "a.pt", 2) + losses([sys.executable], "a.pt", 5)
    assert len(broken) == 5 and broken == pytest.approx(losses([sys.executable], "b.pt", 5), rel=2e-3)
