"""Prints the images a second of one epoch, from making the loader to its last batch: epoch.py DATASET"""

import sys
import time

from patchweave import Loader

if __name__ == "__main__":
    started = time.perf_counter()
    images = sum(len(batch["item_grids"]) for batch in Loader(sys.argv[1], 32, context=256))
    print(images / (time.perf_counter() - started))
