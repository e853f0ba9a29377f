"""How soon commands start, and how well they use the cores and the disk."""

import functools
import time
from concurrent.futures import ThreadPoolExecutor

from bench import files_in, forget, median_seconds, size_of
from checks.rows import Row, at_least, at_most, under, versus


def start_up(bench):
    times, photos, clip = 2 * bench.rounds + 1, bench.inputs.folder("photos_20"), bench.inputs.files("minutes")[0]
    yield under("`--help`", median_seconds(times, lambda: bench.patchweave("--help")), 0.2)
    yield under("`build` of 20 photos", median_seconds(times, lambda: bench.build(photos)), 1.5)
    yield under("`count` of one video", median_seconds(times, lambda: bench.patchweave("count", clip)), 0.5)


def workers(bench):
    for what, source, rounds, target in (
        ("one 720p clip", bench.inputs.files("720p")[0], 3 * bench.rounds - 2, 1),
        ("24 such clips", bench.inputs.folder("720p"), bench.rounds, 1.6),
    ):
        pairs = [[bench.build(source, "--workers", count).seconds for count in (1, 2)] for _ in range(rounds)]
        yield at_least(f"One worker against two, {what}", *map(min, zip(*pairs, strict=True)), target)


def verify(bench):
    bench.build(bench.inputs.folder("photos"))
    check = functools.partial(bench.patchweave, "verify", bench.output, keep_output=True)
    pairs = [
        (forget(bench.output) or _reading_seconds(bench), forget(bench.output) or check().seconds)
        for _ in range(bench.rounds)
    ]
    reading, cold = map(min, zip(*pairs, strict=True))
    yield at_most("`verify` of 10,000 photos' tokens against reading the files, cold cache", cold, reading, 1.25)
    warm = check()
    yield Row("The same, warm cache", versus(warm.seconds, _reading_seconds(bench)))
    busy, rate = warm.processor_seconds / warm.seconds, size_of(bench.output) / 1e9 / warm.seconds
    result = f"{busy:.1f} of {bench.cores}, at {rate:.1f} GB/s"
    yield Row("Cores that `verify` keeps busy, warm cache", result, "75% of them", busy >= 0.75 * bench.cores)


def _reading_seconds(bench):
    def read(path):
        buffer = bytearray(2**20)
        with open(path, "rb", buffering=0) as file:
            while file.readinto(buffer):
                pass

    started = time.perf_counter()
    with ThreadPoolExecutor() as threads:
        list(threads.map(read, files_in(bench.output)))
    return time.perf_counter() - started
