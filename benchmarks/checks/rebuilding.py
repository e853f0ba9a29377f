"""What it costs to ask more of the same videos, and to change only the text."""

import random

from bench import last_json, size_of
from checks.rows import Row, at_most
from inputs import write_lines


def _questions(path, videos, each, wording="What happens"):
    """Write `each` questions about every video, shuffled."""
    records = [
        {"id": f"{video.stem}-{number}", "video": str(video), "caption": f"{wording} in part {number} of {video.stem}?"}
        for video in videos
        for number in range(each)
    ]
    random.Random(0).shuffle(records)
    return write_lines(path, records)


def questions(bench):
    folder, seconds, megabytes = bench.inputs.folder("clips"), {1: [], 7: []}, {}
    for each in (1, 7) * bench.rounds:
        manifest = _questions(bench.scratch / "questions.jsonl", bench.inputs.files("clips"), each)
        seconds[each].append(bench.build(manifest, "--media", folder).seconds)
        megabytes[each] = size_of(bench.output / "media") / 1e6
    what = "Seven shuffled questions a video against one, 135 clips"
    yield at_most(f"{what}: time", min(seconds[7]), min(seconds[1]), 1.25)
    yield at_most(f"{what}: media", megabytes[7], megabytes[1], 1.05, "MB")


def rebuild(bench):
    videos, media = bench.inputs.files("clips_1250"), ("--media", bench.inputs.folder("clips_1250"))
    manifest = _questions(bench.scratch / "questions.jsonl", videos, 1)
    first = bench.build(manifest, *media).seconds
    yield Row("First build of 1,250 clips", f"{first:.0f} s")
    _questions(manifest, videos, 1, "Who appears")
    reusing = ("--reuse", bench.output, "--tokenizer", bench.models["smolvlm"])
    for what, flags, output in (
        ("New text for every clip", (), bench.output),
        ("`--reuse` with another tokenizer", reusing, bench.scratch / "reused"),
    ):
        run = bench.build(manifest, *media, *flags, output=output, keep_output=True)
        if last_json(run)["processed"] != len(videos):
            raise RuntimeError(f"{what} did not build every sample: {run.output}")
        yield at_most(f"{what}, against the first build", run.seconds, first, 0.1)
