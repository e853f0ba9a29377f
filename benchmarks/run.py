"""Runs the benchmarks. With no case named, it runs them all and rewrites the figures in docs/benchmarks.md."""

import argparse
import json
import math
import os
import re
import subprocess
import sys
from pathlib import Path

import psutil

from bench import HERE, Bench
from checks import CHECKS
from races import RACES, run_race

PAGE = HERE.parent / "docs/benchmarks.md"


def table(header, rows):
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in (header, ["---"] * len(header), *rows))


def verdict(holds):
    return {True: "met", False: "**missed**", None: ""}[None if holds is None else bool(holds)]


def versions(python, names):
    program = f"from importlib.metadata import version; print(', '.join(n + ' ' + version(n) for n in {names.split()}))"
    return subprocess.check_output([python, "-c", program], text=True).strip()


def setting(arguments):
    cpu = Path("/proc/cpuinfo").read_text()
    model = re.search(r"model name\s*: (.*)", cpu)
    machine = f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else 'an unnamed CPU'}"
    memory, media = psutil.virtual_memory().total / 2**30, "real photos and videos" if arguments.media else "drawn"
    ours = "ray av pillow simplejpeg kornia-rs onnxruntime pyarrow"
    peers = "torch torchvision torchcodec ray daft datasets transformers webdataset"
    lines = (
        f"Machine: {machine} {'with' if 'vnni' in cpu else 'without'} VNNI, {memory:.0f} GiB.",
        f"Media: {media}{'' if arguments.scale == 1 else f', {arguments.scale:g} times the stated counts'}.",
        f"Rounds: {arguments.rounds}.",
        f"Ours: Python {sys.version.split()[0]}, {versions(sys.executable, ours)}.",
        f"Peers: {versions(arguments.peers_python, peers)}.",
    )
    return "\n".join(f"- {line}" for line in lines)


def figures(results):
    summary, details = [], []
    for name in (name for name in RACES if name in results):
        race, rows, floors = RACES[name], results[name]["rows"], results[name]["floors"]
        ours = rows["patchweave"][0]
        ratio = min(row[0] for label, row in rows.items() if label != "patchweave") / ours
        decoding, libraries = (
            f"{floors[kind]:.1f} s ({ours / floors[kind]:.2f}x)" if kind in floors else "" for kind in ("decode", "all")
        )
        if limit := race.decoding_target:
            decoding += f"; {limit:g}x {verdict(ours <= limit * floors['decode'])}"
        lead, target = f"{math.floor(100 * ratio) / 100:.2f}x", f"{race.target:g}x {verdict(ratio >= race.target)}"
        summary.append([race.title, f"{ours:.1f} s", lead, target, decoding, libraries])
        for label, (best, worst, largest, total) in rows.items():
            work = race.title if label == "patchweave" else ""
            times = (f"{best:.1f}", f"{worst:.1f}", f"{best / ours:.2f}x")
            details.append([work, label, *times, f"{largest:.0f}", f"{total:.0f}"])
    checks = [
        [what, result, f"{target} {verdict(holds)}"]
        for name in CHECKS
        for what, result, target, holds in results.get(name, ())
    ]
    header = [
        "Work",
        "patchweave",
        "Fastest peer takes",
        "Target",
        "Decoding alone (ours is)",
        "Library calls alone (ours is)",
    ]
    return "\n\n".join(
        [
            "## Against the fastest peer",
            table(header, summary),
            "## Every run",
            table(["Work", "Tool", "Best, s", "Worst, s", "Against ours", "Largest, MB", "All processes, MB"], details),
            "## Start-up, scale and loading",
            table(["Measure", "Result", "Target"], checks),
        ]
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=" ".join([*RACES, *CHECKS]))
    parser.add_argument("--media", help="a folder of JPEGs and MP4s; without it, they are drawn")
    parser.add_argument("--work", default=HERE / "work", help="needs about 15 GB")
    parser.add_argument("--scale", type=float, default=1, help="of the number of inputs")
    parser.add_argument("--rounds", type=int, default=2, help="of each race")
    parser.add_argument("--peers-python", required=True)
    arguments = parser.parse_args()
    bench = Bench(arguments.work, arguments.media, arguments.scale, arguments.rounds, arguments.peers_python)
    results = {}
    for name in arguments.cases or [*RACES, *CHECKS]:
        results[name] = run_race(bench, name) if name in RACES else list(CHECKS[name](bench))
        print(name, json.dumps(results[name], default=bool), file=sys.stderr, flush=True)
    text = f"{setting(arguments)}\n\n{figures(results)}"
    print(text)
    if not arguments.cases:
        before, opening, _, closing, after = re.split(r"(<!-- /?figures -->)", PAGE.read_text())
        PAGE.write_text(f"{before}{opening}\n{text}\n{closing}{after}")


if __name__ == "__main__":
    main()
