"""Prints the processor seconds that a sample takes to reach `forward`'s arguments: collate.py DATASET SAMPLES"""

import json
import sys
import time

import patchweave

if __name__ == "__main__":
    packs = patchweave.open(sys.argv[1])[: int(sys.argv[2])].packed(pack=False)
    packs.collate([packs[0]])
    started = time.process_time()
    values = sum(packs.collate([packs[index]])["pixel_values"].numel() for index in range(1, len(packs)))
    print(json.dumps({"seconds": (time.process_time() - started) / (len(packs) - 1), "values": values}))
