"""Does a Flamingo learn to use our attachment? Trains one to name the colours of drawn shapes.

python benchmarks/flamingo_shapes.py WORK_FOLDER [STEPS]
"""

import json
import random
import sys
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw

import patchweave
from patchweave.loading.pytorch import to_torch

sys.path.insert(0, str(Path(__file__).parents[1] / "jobs"))
import train_flamingo

COLOURS = ("red", "green", "blue", "yellow", "purple", "orange")


def build_documents(folder, count, seed):
    """Two or three shapes a document, each of a colour drawn by itself, so that text alone can only guess."""
    draws = random.Random(seed)
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "documents.jsonl", "w") as manifest:
        for document in range(count):
            parts = []
            for number in range(draws.randint(2, 3)):
                colour, name = draws.choice(COLOURS), f"{document}-{number}.png"
                image = Image.new("RGB", (64, 64), (draws.randint(200, 255),) * 3)
                circle = (draws.randint(24, 40), draws.randint(24, 40), draws.randint(16, 26))
                ImageDraw.Draw(image).regular_polygon(circle, draws.choice((3, 4, 6, 30)), draws.randrange(90), colour)
                image.save(folder / name)
                parts += [{"image": name}, {"text": f"It is {colour}"}]
            manifest.write(json.dumps({"id": document, "parts": parts}) + "\n")
    patchweave.build(folder / "documents.jsonl", folder / "dataset", model="flamingo", size=64)
    return folder / "dataset"


@torch.no_grad()
def accuracy(model, location, shuffled):
    """How often the likeliest of all tokens is the right colour. `shuffled` attaches text to another of its images."""
    loader = patchweave.Loader(location, 32, context=20, shuffle=False)
    colour_ids = [loader.datasets[0].tokenizer.encode(f" {colour}").ids[0] for colour in COLOURS]
    right = []
    for batch in loader:
        if shuffled:
            attachment = batch["attachment"]
            batch["attachment"] = np.where(attachment, attachment % attachment.max(1, keepdims=True).clip(1) + 1, 0)
        targets = torch.from_numpy(np.roll(batch["input_ids"], -1, axis=1))
        wanted = torch.isin(targets, torch.tensor(colour_ids))
        right += (model(to_torch(batch), wanted).argmax(-1) == targets[wanted]).tolist()
    return sum(right) / len(right)


def run(folder, steps, documents=1500):
    training, held_out = (
        build_documents(folder / "training", documents, 0),
        build_documents(folder / "held-out", 160, 1),
    )
    started = time.perf_counter()
    arguments = [training, "--steps", steps, "--context", 20, "--batch-size", 8, "--checkpoint", folder / "flamingo.pt"]
    model = train_flamingo.train(train_flamingo.parse_settings(list(map(str, arguments)))).cpu()
    seconds = time.perf_counter() - started
    return {"seconds": seconds, "right": accuracy(model, held_out, False), "shuffled": accuracy(model, held_out, True)}


if __name__ == "__main__":
    print(run(Path(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 200))
