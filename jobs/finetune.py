"""Builds a dataset from conversations, and fine-tunes a vision-language checkpoint on it with Trainer.

    python jobs/finetune.py chats.jsonl -o run/ --store features
    torchrun --nproc-per-node 8 jobs/finetune.py chats.jsonl -o run/

The vision side stays frozen. Run it again to resume; the model and its processor are saved in run/model.
Other ranks wait only half an hour for the build, so make a large run/dataset with `patchweave build` first.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForImageTextToText, AutoProcessor, Trainer, TrainingArguments

import patchweave


def training_arguments(settings: argparse.Namespace) -> Any:
    return TrainingArguments(
        str(settings.output / "checkpoints"),
        num_train_epochs=settings.epochs,
        per_device_train_batch_size=settings.batch_size,
        per_device_eval_batch_size=settings.batch_size,
        learning_rate=settings.learning_rate,
        logging_steps=10,
        save_total_limit=1,
        use_cpu=not torch.accelerator.is_available(),
        ddp_find_unused_parameters=False,
    )


def load_model(settings: argparse.Namespace) -> Any:
    """The checkpoint, with only its language model, or the last `--layers` layers of that, left to train."""
    model = AutoModelForImageTextToText.from_pretrained(settings.model, dtype=torch.float32).requires_grad_(False)
    language_model = model.get_decoder()
    (language_model.layers[-settings.layers :] if settings.layers else language_model).requires_grad_(True)
    return model


def finetune(settings: argparse.Namespace) -> Any:
    """Returns the Trainer, after training."""
    arguments, location = training_arguments(settings), settings.output / "dataset"
    with arguments.main_process_first(local=False):
        if arguments.process_index == 0:
            patchweave.build(settings.sources, location, model=settings.model, store=settings.store, size=settings.size)
    train, held = patchweave.open(location).split(settings.held_out)
    packs = train.packed(settings.context)
    trainer = Trainer(load_model(settings), arguments, train_dataset=packs, data_collator=packs.collate)
    trainer.train(resume_from_checkpoint=any(Path(arguments.output_dir).glob("checkpoint-*")))
    if len(held):
        trainer.log_metrics("eval", trainer.evaluate(held.packed(settings.context)))
    trainer.save_model(settings.output / "model")
    if trainer.is_world_process_zero():
        AutoProcessor.from_pretrained(location).save_pretrained(settings.output / "model")
    return trainer


def parse_settings(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sources", nargs="+")
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--store", choices=["encoded", "patches", "features"], default="encoded")
    parser.add_argument("--size", help="as for `patchweave build`: a smaller one spends fewer tokens on a picture")
    parser.add_argument("--context", type=int, help="positions in a packed row; by default the model's window")
    parser.add_argument("--held-out", type=float, default=0.05, help="the share of samples to evaluate on")
    parser.add_argument("--layers", type=int, default=0, help="train only this many of the last layers")
    parser.add_argument("--epochs", type=float, default=1)
    parser.add_argument("--batch-size", type=int, default=1, help="packed rows a step, on each device")
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    return parser.parse_args(arguments)


if __name__ == "__main__":
    try:
        finetune(parse_settings())
    except patchweave.PatchweaveError as error:
        raise SystemExit(f"error: {error}") from None
