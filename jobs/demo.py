"""Draws the demo's media, uploads them, builds them on the cluster that runs this script, and verifies the result.

ray job submit --working-dir jobs -- python demo.py s3://patchweave/demo
"""

import sys
import tempfile
from pathlib import Path

import patchweave
from patchweave.cli.building import print_build
from patchweave.cli.demo_media import draw_media
from patchweave.storage import files

root = sys.argv[1]
if files.stat(f"{root}/media/samples.jsonl") is None:
    with tempfile.TemporaryDirectory() as folder:
        draw_media(Path(folder))
        for path in sorted(Path(folder).iterdir(), key=lambda path: path.suffix == ".jsonl"):
            files.write_bytes(root, f"media/{path.name}", path.read_bytes())
print_build(patchweave.build(f"{root}/media/samples.jsonl", f"{root}/dataset", ray="auto"), as_json=False)
sys.exit("\n".join(patchweave.verify(f"{root}/dataset").problems) or 0)
