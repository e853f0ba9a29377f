"""Starts a build and a loader that follows it, and prints when the first batch came: follow.py SOURCE OUTPUT"""

import json
import subprocess
import sys
import time

import patchweave

if __name__ == "__main__":
    source, output = sys.argv[1:]
    started, first_seconds, ids = time.perf_counter(), None, []
    with subprocess.Popen([sys.executable, "-m", "patchweave", "build", source, "-o", output], stdout=sys.stderr):
        for batch in patchweave.Loader(output, 32, context=256, follow=True):
            first_seconds = first_seconds or time.perf_counter() - started
            ids += [name for row in batch["sample_ids"] for name in row]
    print(json.dumps({"first_seconds": first_seconds, "samples": len(ids), "distinct": len(set(ids))}))
