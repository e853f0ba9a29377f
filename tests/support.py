"""Ways to make inputs, run commands and read results, for all tests."""

import contextlib
import hashlib
import json
import os
import shutil
import subprocess
import sys
import time
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import psutil
import pytest
from PIL import Image

import patchweave

ROOT = Path(__file__).parents[1]
CASES = ROOT / "tests/cases"
VIT, GPT2, CHAT = "google/vit-base-patch16-224", "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
QUADRANTS = [[200, 40, 40], [40, 180, 60], [40, 60, 200], [235, 235, 235]]
SMALL = {"store": "patches", "size": 32}  # four tokens an image
SMALL_FLAGS = ("--store", "patches", "--size", "32")
COMMAND = (sys.executable, "-m", "patchweave")


def need(found, what):
    """Skips where a program is absent, except in CI, which installs them all."""
    if not found:
        (pytest.fail if os.environ.get("PATCHWEAVE_REQUIRE_ALL") else pytest.skip)(f"{what} is not installed")
    return found


def own_network():
    """A prefix that leaves a command only loopback, so that nothing it listens on or calls can be reached."""
    prefix = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    works = shutil.which("unshare") and subprocess.run([*prefix, "true"], capture_output=True).returncode == 0
    return need(works and prefix, "a network namespace (unshare, ip)")


def run(*arguments, status=0, prefix=(), **more):
    result = subprocess.run(
        [*prefix, *COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=300, **more
    )
    assert "Traceback" not in result.stderr, result.stderr
    assert result.returncode == status, result.stdout + result.stderr
    return result


@contextlib.contextmanager
def started(*arguments, **more):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with psutil.Popen([*COMMAND, *map(str, arguments)], **pipes | more) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                process.kill()


def wait_for(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return result


def descendants(process, command_word=""):
    found = []
    with contextlib.suppress(psutil.Error):
        for child in process.children(recursive=True):
            with contextlib.suppress(psutil.Error):
                found += [child] * (command_word in " ".join(child.cmdline()))
    return found


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def built(source, output, **settings):
    """The dataset, once it has been verified."""
    patchweave.build(source, output, **settings)
    assert patchweave.verify(output).problems == []
    return patchweave.open(output)


def by_id(budget):
    return {row["id"]: row for row in budget.to_pylist()}


def text_of(sample):
    """With runs of placeholders shortened to one."""
    ids = sample.input_ids
    keep = (sample.token_types != 2) | (np.diff(ids, prepend=-1) != 0)
    return sample.dataset.tokenizer.decode(ids[keep].tolist(), skip_special_tokens=False)


def tree(root, state=True):
    paths = (path for path in sorted(Path(root).rglob("*")) if path.is_file())
    hashes = {str(path.relative_to(root)): hashlib.sha256(path.read_bytes()).hexdigest() for path in paths}
    return {name: digest for name, digest in hashes.items() if state or not name.startswith("state/")}


def write_lines(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join((r if isinstance(r, str) else json.dumps(r)) + "\n" for r in records))
    return path


def flat(path, colour, size=(40, 30)):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size, colour).save(path)
    return path


def noise_image(size, seed=0):
    """Detail at several scales, as in a photograph."""
    random = np.random.default_rng(seed)
    layers = (Image.fromarray(random.integers(0, 256, (side, side, 3), np.uint8)) for side in (5, 20, 90, 300))
    weighted = zip(layers, (0.5, 0.25, 0.15, 0.1), strict=True)
    return Image.fromarray(sum(np.asarray(a.resize(size, 3)) * share for a, share in weighted).astype(np.uint8))


def noise(path, size, seed=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    noise_image(size, seed).save(path, quality=95)
    return path


def quadrant_image(size=(96, 64)):
    return Image.fromarray(np.uint8(QUADRANTS).reshape(2, 2, 3)).resize(size, Image.Resampling.NEAREST)


def quadrants_of(pixels):
    height, width, _ = pixels.shape
    return np.array([pixels[y * height // 8, x * width // 4] for y in (1, 7) for x in (1, 3)], int)


def numbered_frame(index, size=(160, 96)):
    """Quadrants above, and the index below as ten blocks, as in cases/awkward."""
    bits = np.uint8([[255 * (index >> shift & 1) for shift in range(9, -1, -1)]])
    frame = Image.fromarray(bits).convert("RGB").resize(size, Image.Resampling.NEAREST)
    frame.paste(quadrant_image((size[0], size[1] // 2)))
    return frame


def numbers_of(frames):
    _, height, width, _ = frames.shape
    bits = frames[:, height * 3 // 4, (np.arange(10) * 2 + 1) * width // 20, 1] > 128
    return (bits @ (1 << np.arange(9, -1, -1))).tolist()


def video(path, count, rate=10, codec="libx264", size=(160, 96), frames=None, audio_seconds=0, turn=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w") as container:
        defaults = {"g": "12", "x265-params": "log-level=0"} | ({"b": "600k"} if "26" not in codec else {})
        stream = container.add_stream(codec, Fraction(rate), width=size[0], height=size[1], options=defaults | options)
        stream.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        if turn:
            stream.set_display_rotation(*turn)
        if audio_seconds:
            sound = container.add_stream("aac", 8000, layout="mono")
            silence = av.AudioFrame.from_ndarray(np.zeros((1, int(8000 * audio_seconds)), np.float32), "fltp", "mono")
            silence.sample_rate, silence.pts = 8000, 0
            container.mux([*sound.encode(silence), *sound.encode()])
        for image in frames or (numbered_frame(index % 1024, size) for index in range(count)):
            container.mux(stream.encode(av.VideoFrame.from_image(image)))
        container.mux(stream.encode())
    return path


def relative_error(actual, expected):
    expected = np.asarray(expected, np.float64)
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)
