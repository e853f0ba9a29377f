"""An epoch through other tools' loaders."""

import json
import time
from pathlib import Path

import numpy as np
import torch
from common import CORES, OUTPUT, SOURCE, main, paths
from tokens import load_image


def time_epoch(make_loader, key):
    """Loaders are timed from construction to the last batch, because a training job pays for its imports once."""
    started = time.perf_counter()
    images = sum(len(batch[key]) for batch in make_loader())
    print(json.dumps(images / (time.perf_counter() - started)))


def run_webdataset_loader():
    import webdataset

    def make():
        stream = (
            webdataset.WebDataset(paths(), shardshuffle=4)
            .shuffle(1000)
            .map(lambda s: (load_image(s["jpg"])[0], s["txt"]))
        )
        return torch.utils.data.DataLoader(stream.batched(32), None, num_workers=CORES)

    time_epoch(make, 0)


def run_datasets_convert():
    import datasets
    import pyarrow

    def rows():
        for path in sorted(Path(SOURCE, "media").iterdir()):
            for batch in pyarrow.ipc.open_file(path).read_all()["tokens"].chunks:
                yield from ({"tokens": t} for t in batch.flatten().flatten().to_numpy().reshape(-1, 196, 768))

    features = datasets.Features({"tokens": datasets.Array2D((196, 768), "float16")})
    datasets.Dataset.from_generator(rows, features, f"{OUTPUT}/cache", writer_batch_size=32).save_to_disk(
        f"{OUTPUT}/saved"
    )


def run_datasets_loader():
    """Straight from Arrow to NumPy, which is faster than its own numpy and torch formats."""
    import datasets

    def make():
        table = datasets.load_from_disk(SOURCE).shuffle(0, keep_in_memory=True).with_format("arrow")
        for batch in table.iter(32):
            parts = [chunk.storage.flatten().flatten().to_numpy() for chunk in batch["tokens"].chunks]
            yield {"tokens": np.concatenate(parts).reshape(-1, 196, 768)}

    time_epoch(make, "tokens")


if __name__ == "__main__":
    main(globals())
