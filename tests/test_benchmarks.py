"""The benchmark's command, on tiny inputs. It checks that the page gets written, and no speed."""

import os
import re
import shutil
import subprocess

from races import NAMES, RACES
from support import ROOT, need, noise, own_network, video


def test_make_benchmark_rewrites_the_figures(tmp_path):
    need((ROOT / ".venv-peers/.installed").exists(), "the peers' environment (make .venv-peers/.installed)")
    for name in (".venv", ".venv-peers"):
        (tmp_path / name).symlink_to(ROOT / name)
    for name in ("Makefile", "pyproject.toml"):
        shutil.copy2(ROOT / name, tmp_path)
    for name in ("benchmarks", "docs"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("work"))
    noise(tmp_path / "media/a.jpg", (320, 240)), video(tmp_path / "media/a.mp4", 30)
    command = [*own_network(), "make", "benchmark", "MEDIA=media", "FLAGS=--scale 0.005 --rounds 1"]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"HF_HUB_OFFLINE": "1"}, check=True, timeout=1800)

    old, new = (re.split("<!-- /?figures -->", (top / "docs/benchmarks.md").read_text()) for top in (ROOT, tmp_path))
    assert old[::2] == new[::2] and "0.005 times the stated counts" in new[1]
    assert all(name in new[1] for name in (*NAMES.values(), *(race.title for race in RACES.values())))
    # The committed page has the rows that the command makes.
    assert re.findall(r"(?m)^\|[^|]*", old[1]) == re.findall(r"(?m)^\|[^|]*", new[1])
