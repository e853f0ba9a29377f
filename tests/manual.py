"""Runs the code on a page of the manual."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import patchweave
from support import ROOT, noise, video, write_lines

BLOCK = re.compile(r"^```(sh|python|yaml)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def make_workspace(folder):
    """The files that the manual's examples name."""
    noise(folder / "photos/dog.jpg", (320, 240)), noise(folder / "photos/cow.jpg", (240, 320), 1)
    video(folder / "clips/cat.mp4", 20), video(folder / "clips/bird.mp4", 30)
    (folder / "captions.csv").write_text("image,caption\nphotos/dog.jpg,A dog\nphotos/cow.jpg,A cow\n")
    walk = [{"text": "My dog:"}, {"image": "photos/dog.jpg"}, {"text": "and the cat"}, {"video": "clips/cat.mp4"}]
    turns = [{"role": "user", "content": "<image>What is it?"}, {"role": "assistant", "content": "A dog."}]
    write_lines(folder / "chats.jsonl", [{"images": ["photos/dog.jpg"], "messages": turns}])
    records = [{"id": "walk", "parts": walk}, {"id": "cow", "image": "photos/cow.jpg", "caption": "A cow"}]
    patchweave.build(write_lines(folder / "samples.jsonl", records), folder / "out")
    for name in ("configs", "jobs"):
        shutil.copytree(ROOT / name, folder / name)
    (folder / "ray_bootstrap_config.yaml").write_text("{}")  # stops the Ray Data recipe from asking who the host is
    return folder


def run_page(page, folder, python=sys.executable):
    environment = os.environ | {
        "PATH": os.pathsep.join([str(Path(python).parent), os.environ["PATH"]]),
        "HOME": str(folder),
        "HF_HOME": os.environ.get("HF_HOME", os.path.expanduser("~/.cache/huggingface")),
        "HF_DATASETS_CACHE": str(folder / "datasets-cache"),
        "HF_UPDATE_DOWNLOAD_COUNTS": "0",
        "RAY_ADDRESS": "local",
    }
    program = []
    for language, code in BLOCK.findall(page.read_text()):
        if language == "yaml":
            (folder / code.split()[1]).write_text(code)
        elif language == "sh":
            subprocess.run(["bash", "-ec", code], cwd=folder, env=environment, check=True, timeout=300)
        else:
            program.append(code)
    subprocess.run([python, "-c", "\n".join(program)], cwd=folder, env=environment, check=True, timeout=300)
