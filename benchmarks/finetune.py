"""Does jobs/finetune.py teach SmolVLM-256M something, and how fast, beside the usual recipe?

python benchmarks/finetune.py WORK_FOLDER [PICTURES]

Each drawn picture shows one shape, and the question asks for its team, which follows from its colour by a rule that the
base model cannot know. Accuracy is the share of held-out pictures whose whole answer is the likeliest, token by token.
"""

import contextlib
import json
import random
import sys
import time
from pathlib import Path

import torch
from PIL import Image, ImageDraw
from transformers import AutoProcessor, Trainer

import patchweave

sys.path.insert(0, str(Path(__file__).parents[1] / "jobs"))
import finetune

TEAMS = {"red": "North", "green": "South", "blue": "East", "yellow": "West"}
QUESTION = "Which team does this flag belong to?"
SIZE, CONTEXT, STEP_SAMPLES, TIMED_SAMPLES = 512, 400, 4, 24  # one view a picture, and four samples a packed row
FLAGS = ("--size", SIZE, "--context", CONTEXT, "--layers", 8, "--learning-rate", 3e-4, "--held-out", 0.25)


def draw_chats(folder, count):
    draws, records = random.Random(0), []
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(count):
        colour, picture = (
            list(TEAMS)[number % len(TEAMS)],
            Image.new("RGB", (SIZE, SIZE), (draws.randint(200, 255),) * 3),
        )
        circle = (draws.randint(180, 330), draws.randint(180, 330), draws.randint(110, 180))
        ImageDraw.Draw(picture).regular_polygon(circle, draws.choice((3, 4, 6, 30)), draws.randrange(90), colour)
        picture.save(folder / f"{number}.png")
        question = [{"type": "image"}, {"type": "text", "text": QUESTION}]
        answer = [{"type": "text", "text": TEAMS[colour]}]
        messages = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        records.append({"id": str(number), "messages": messages, "images": [f"{number}.png"]})
    (folder / "chats.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return records


@torch.no_grad()
def accuracy(model, held, shuffled=False):
    """With `shuffled`, each conversation gets the picture of a random held-out one."""
    packs = held.packed(pack=False)
    order = random.Random(0).sample(range(len(packs)), len(packs)) if shuffled else range(len(packs))
    right = 0
    for index, other in enumerate(order):
        batch = packs.collate([packs[index]])
        batch["mm_encoder_outputs"] = packs.collate([packs[other]])["mm_encoder_outputs"]
        labels = batch.pop("labels")[0, 1:]
        right += bool((model.eval()(**batch).logits[0, :-1].argmax(-1) == labels)[labels != -100].all())
    return right / len(packs)


def usual_collator(settings, folder):
    """The processor in a collator, with padded batches."""
    processor = AutoProcessor.from_pretrained(settings.model, size={"longest_edge": SIZE})
    image_id = processor.tokenizer.convert_tokens_to_ids("<image>")

    def collate(records):
        texts = [processor.apply_chat_template(record["messages"]) for record in records]
        pictures = [[Image.open(folder / name).convert("RGB") for name in record["images"]] for record in records]
        batch = processor(text=texts, images=pictures, padding=True, return_tensors="pt")
        is_ignored = (batch["attention_mask"] == 0) | (batch["input_ids"] == image_id)
        return batch | {"labels": batch["input_ids"].masked_fill(is_ignored, -100), "use_cache": False}

    return collate


def samples_a_second(settings, rows, collate, rows_a_step):
    """Of one epoch of `Trainer` over TIMED_SAMPLES, with the job's model and arguments and no checkpoint."""
    arguments = finetune.training_arguments(settings)
    arguments.per_device_train_batch_size, arguments.num_train_epochs = rows_a_step, 1
    arguments.save_strategy, arguments.remove_unused_columns = "no", False
    trainer = Trainer(finetune.load_model(settings), arguments, collate, rows)
    started = time.perf_counter()
    trainer.train()
    return TIMED_SAMPLES / (time.perf_counter() - started)


def run(folder, pictures=128, epochs=3, races=True):
    records = draw_chats(folder, pictures)
    flags = (folder / "chats.jsonl", "-o", folder / "run", "--store", "features", "--epochs", epochs, *FLAGS)
    settings, result = finetune.parse_settings(list(map(str, flags))), {"pictures": pictures, "epochs": epochs}
    locations = {"features": settings.output / "dataset", "encoded": folder / "encoded"}
    for store, location in locations.items():
        started = time.perf_counter()
        patchweave.build(settings.sources, location, model=settings.model, store=store, size=SIZE)
        result[f"{store}_build_seconds"] = time.perf_counter() - started

    _, held = patchweave.open(locations["features"]).split(settings.held_out)
    result |= {"held_out": len(held), "chance": 1 / len(TEAMS), "before": accuracy(finetune.load_model(settings), held)}
    started = time.perf_counter()
    model = finetune.finetune(settings).model
    result["job_seconds"] = time.perf_counter() - started
    result |= {"after": accuracy(model, held), "shuffled": accuracy(model, held, shuffled=True)}

    if races:
        collate = usual_collator(settings, folder)
        result["usual_samples_a_second"] = samples_a_second(settings, records[:TIMED_SAMPLES], collate, STEP_SAMPLES)
        for store, location in locations.items():
            packs = patchweave.open(location)[:TIMED_SAMPLES].packed(CONTEXT)
            result[f"{store}_samples_a_second"] = samples_a_second(settings, packs, packs.collate, 1)
    return result


if __name__ == "__main__":
    with contextlib.redirect_stdout(sys.stderr):  # Trainer prints its log
        figures = run(Path(sys.argv[1]), *map(int, sys.argv[2:]))
    print(json.dumps(figures))
