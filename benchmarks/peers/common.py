"""What the peers share. Each runs in their own environment, as MODULE.py FUNCTION SOURCE OUTPUT MODEL [MORE]."""

import itertools
import json
import multiprocessing
import os
import sys
import uuid
from pathlib import Path

import numpy as np
import torch
from torchvision import io

# Ray Data's workers have arguments of their own, and inherit ours.
NAME, SOURCE, OUTPUT, MODEL, *MORE = json.loads(os.environ.setdefault("PEER_ARGUMENTS", json.dumps(sys.argv[1:])))
CORES = len(os.sched_getaffinity(0))
BATCH = 16


def paths():
    return sorted(map(str, Path(SOURCE).iterdir()))


def chunks(values, size):
    values = iter(values)
    return iter(lambda: list(itertools.islice(values, size)), [])


def decoded(data):
    """Decode a path or bytes to (3, height, width)."""
    encoded = io.read_file(data) if isinstance(data, str) else torch.frombuffer(bytearray(data), dtype=torch.uint8)
    return io.decode_image(encoded, io.ImageReadMode.RGB, apply_exif_orientation=True)


def save(*arrays):
    with open(f"{OUTPUT}/{uuid.uuid4().hex}.npy", "wb") as file:
        for array in arrays:
            np.save(file, array)


def in_pool(function, work):
    """Callers load everything first, so that the forked workers start at no cost."""
    with multiprocessing.get_context("fork").Pool(CORES) as pool:
        return list(pool.imap_unordered(function, work))


def main(functions):
    os.makedirs(OUTPUT, exist_ok=True)
    functions[NAME]()
