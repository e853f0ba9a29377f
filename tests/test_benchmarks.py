"""The benchmark's command, on tiny inputs. It checks that the page gets written, and no speed."""

import io
import os
import re
import shutil
import subprocess

import av
import numpy as np
import pytest
from PIL import Image

from bench import fetch_models
from media_files import Encoding, drawn, encoded, numbered, panning, saved
from races import BASELINE, PEERS, RACES, SWEEP
from run import CASES
from support import ROOT, need, noise, own_network, video


@pytest.mark.parametrize(("suffix", "kind"), [(".jpg", "JPEG"), (".png", "PNG"), (".webp", "WEBP"), (".mp4", None)])
def test_numbered_copies_have_their_own_bytes_and_the_same_pixels(suffix, kind):
    def pixels(data):
        if kind:
            return np.asarray(Image.open(io.BytesIO(data)))
        with av.open(io.BytesIO(data)) as container:
            return np.stack([frame.to_ndarray() for frame in container.decode(video=0)])

    picture = drawn(0, (64, 48))
    original = saved(picture, kind) if kind else encoded(panning(picture), Encoding("libx264", (64, 48), 4, 0.3))
    copies = [numbered(original, suffix, number) for number in range(3)]
    assert len({original, *copies}) == 4
    assert all(np.array_equal(pixels(copy), pixels(original)) for copy in copies)


def make_benchmark(folder, *flags):
    installed = (f"--old-file={name}" for name in (".venv/.installed-dev", ".venv-peers/.installed"))
    command = [*own_network(), "make", *installed, "benchmark", "MEDIA=media"]
    command.append(f"FLAGS=--scale 0.002 --rounds 1 {' '.join(flags)}")
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=1800)


def page_of(folder):
    """The prose before the figures, the figures, and the prose after them."""
    return re.split("<!-- /?figures -->", (folder / "docs/benchmarks.md").read_text())


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """A copy of the benchmarks in which every case has run, but for the fine-tuning job, which has its own test."""
    need((ROOT / ".venv-peers/.installed").exists(), "the peers' environment (make .venv-peers/.installed)")
    folder = tmp_path_factory.mktemp("benchmarks")
    for name in (".venv", ".venv-peers"):
        (folder / name).symlink_to(ROOT / name)
    shutil.copy2(ROOT / "Makefile", folder)
    for name in ("benchmarks", "docs"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("work"))
    noise(folder / "media/a.jpg", (320, 240)), video(folder / "media/a.mp4", 30)
    fetch_models()
    result = make_benchmark(folder, "--write", f"--baseline {ROOT}", *(name for name in CASES if name != "finetune"))
    assert result.returncode == 0, result.stdout + result.stderr
    assert BASELINE in result.stdout
    return folder


@pytest.mark.slow
def test_make_benchmark_rewrites_the_figures(finished):
    old, new = page_of(ROOT), page_of(finished)
    assert old[::2] == new[::2] and "0.002 times the stated counts" in new[1] and "Not measured: finetune." in new[1]
    assert all(name in new[1] for name in (*PEERS.values(), *(race.title for race in (RACES | SWEEP).values())))
    assert "patchweave `--ray local`" in new[1] and BASELINE not in new[1]


@pytest.mark.slow
def test_the_committed_page_has_the_rows_that_the_command_makes(finished):
    old, new = (set(re.findall(r"(?m)^\|[^|]*", page_of(top)[1])) for top in (ROOT, finished))
    if not old:
        pytest.skip("the page has no figures yet")
    assert not new - old


@pytest.mark.slow
def test_a_failing_case_loses_only_its_own_figures(finished, tmp_path):
    shutil.copytree(finished, folder := tmp_path / "copy", symlinks=True)
    (folder / "benchmarks/subsets.py").write_text("raise SystemExit('out of order')")
    result = make_benchmark(folder, "--write", "subsets", "packing")
    assert result.returncode and "out of order" in result.stdout and "# packing" in result.stdout
    figures = page_of(folder)[1]
    assert "Not measured: finetune, subsets." in figures and "`split`" not in figures
    assert RACES["photos"].title in figures and "Packing" in figures
