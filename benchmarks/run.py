"""Runs the benchmarks. With no case named, it runs them all and rewrites the figures in docs/benchmarks.md."""

import argparse
import json
import re
import subprocess
import sys
import time
import traceback
from pathlib import Path

import psutil

import inputs
import page
from bench import HERE, Bench
from checks import CHECKS
from patchweave.embed.projector import cpu_has_8_bit_dot_product
from races import RACES, SWEEP, run_race

CASES = [*RACES, *SWEEP, *CHECKS]


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"{' '.join(CASES)}, or sweep for {' '.join(SWEEP)}")
    parser.add_argument("--media", help="a folder of JPEGs and MP4s; without it, they are drawn")
    parser.add_argument("--work", default=HERE / "work", help="for inputs and saved results; needs about 30 GB")
    parser.add_argument("--scale", type=float, default=1, help="of the number of inputs")
    parser.add_argument("--rounds", type=int, default=2, help="of each race")
    parser.add_argument("--baseline", metavar="DIR", help="a checkout of another release, for the printed races")
    parser.add_argument("--write", action="store_true", help="rewrite the page from all saved results")
    parser.add_argument("--inputs-only", action="store_true", help="make the inputs, and run nothing")
    parser.add_argument("--page-only", action="store_true", help="rewrite the page, and run nothing")
    parser.add_argument("--peers-python", required=True)
    arguments = parser.parse_args()
    arguments.cases = [name for given in arguments.cases for name in (SWEEP if given == "sweep" else [given])]
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"no such case: {' '.join(sorted(unknown))}")
    return arguments


def versions(python, names):
    program = f"from importlib.metadata import version; print(', '.join(n + ' ' + version(n) for n in {names.split()}))"
    return subprocess.check_output([python, "-c", program], text=True).strip()


def setting(bench, missing):
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    machine = f"{bench.cores} cores of {model[1] if model else 'an unnamed CPU'}"
    memory, media = psutil.virtual_memory().total / 2**30, "real photos and videos" if bench.inputs.media else "drawn"
    ours = "ray av pillow simplejpeg kornia-rs onnxruntime pyarrow"
    peers = "torch torchvision torchcodec ray daft datasets transformers webdataset"
    lines = (
        f"Machine: {machine} {'with' if cpu_has_8_bit_dot_product() else 'without'} VNNI, {memory:.0f} GiB.",
        f"Media: {media}{'' if bench.scale == 1 else f', {bench.scale:g} times the stated counts'}.",
        f"Ours: Python {sys.version.split()[0]}, {versions(sys.executable, ours)}.",
        f"Peers: {versions(bench.peers_python, peers)}.",
        *([f"Not measured: {', '.join(missing)}."] if missing else []),
    )
    return "\n".join(f"- {line}" for line in lines)


def run_case(bench, name, path):
    """Save a case's results, and tell whether there are any. One that fails leaves none, not an earlier run's."""
    started = time.perf_counter()
    path.unlink(missing_ok=True)
    bench.clear()
    try:
        if name in CHECKS:
            result = list(CHECKS[name](bench))
        else:
            result = run_race(bench, (RACES | SWEEP)[name], bench.rounds if name in RACES else 1)
        path.write_text(json.dumps(result, default=bool))
        shown = page.figures({name: result}, with_baseline=True)
    except Exception:
        shown = f"FAILED\n{traceback.format_exc()}"
    bench.clear()
    print(f"# {name}, in {time.perf_counter() - started:.0f} s\n\n{shown}\n", flush=True)
    return path.exists()


def main():
    given = parse_arguments()
    bench = Bench(given.work, given.media, given.scale, given.rounds, given.peers_python, given.baseline)
    if given.inputs_only:
        for name in inputs.NAMES:
            print(bench.inputs.folder(name), flush=True)
        return
    (bench.work / "results").mkdir(exist_ok=True)
    paths = {name: bench.work / f"results/{name}.json" for name in CASES}
    chosen = [] if given.page_only else given.cases or CASES
    failed = [name for name in chosen if not run_case(bench, name, paths[name])]
    if given.write or not given.cases:
        results = {name: json.loads(path.read_text()) for name, path in paths.items() if path.exists()}
        head = setting(bench, [name for name in CASES if name not in results])
        page.rewrite(HERE.parent / "docs/benchmarks.md", f"{head}\n\n{page.figures(results)}")
    if failed:
        sys.exit(f"failed: {' '.join(failed)}")


if __name__ == "__main__":
    main()
