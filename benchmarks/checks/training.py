"""From a dataset to a model: fine-tuning, collating, features and the loader."""

import os
import shutil

from bench import HERE, ONE_THREAD, forget, last_json
from checks.rows import Row, at_least, under, versus


def finetune(bench):
    run = bench.script("finetune.py", bench.scratch, *([max(32, bench.inputs.scaled(128))] if bench.scale < 1 else []))
    chance, before, after, shuffled = (run[name] for name in ("chance", "before", "after", "shuffled"))
    what = "`jobs/finetune.py` on SmolVLM-256M: held-out accuracy"
    result = f"{before:.0%} before and {after:.0%} after, on {run['held_out']} pictures"
    yield Row(what, result, "30 points over both the base model and chance", after >= max(before, chance) + 0.3)
    result = f"{shuffled:.0%}, where chance is {chance:.0%}"
    yield Row("The same with the pictures shuffled", result, "within 20 points of chance", shuffled <= chance + 0.2)
    yield under("That job, without its build", run["job_seconds"], 600)
    usual, unit = run["usual_samples_a_second"], "samples a second"
    yield at_least(
        "Training from `features` against the usual recipe", run["features_samples_a_second"], usual, 3, unit
    )
    yield Row("Training from `encoded` against the usual recipe", versus(run["encoded_samples_a_second"], usual, unit))
    for store in ("features", "encoded"):
        result = f"{run[f'{store}_build_seconds']:.1f} s for {run['pictures']} pictures"
        yield Row(f"The one-off build of `{store}`", result)


def collate(bench):
    folder, dataset = bench.inputs.folder("chats_500"), bench.scratch / "chats"
    bench.build(folder / "chats.jsonl", "--model", bench.models["smolvlm"], "--store", "encoded", output=dataset)
    count = bench.inputs.scaled(200)
    ours = bench.script("probes/collate.py", dataset, count, environment=ONE_THREAD)
    theirs = last_json(bench.peer("processors:run_collator", folder / "chats.jsonl", "smolvlm", count))
    if ours["values"] != theirs["values"]:
        raise RuntimeError(f"the two made different numbers of pixels: {ours} and {theirs}")
    what = "SmolVLM's processor on the files against `collate` from `encoded`, processor time a sample"
    yield at_least(what, 1e3 * theirs["seconds"], 1e3 * ours["seconds"], 3, "ms")


def features(bench):
    photos, log = bench.inputs.folder("photos_400"), bench.scratch / "encoder-seconds"
    paths = filter(None, (str(HERE / "probes/encoder_clock"), os.environ.get("PYTHONPATH")))
    clock = {"PYTHONPATH": os.pathsep.join(paths), "ENCODER_CLOCK": str(log)}

    def busy_share(run):
        seconds = sum(map(float, log.read_text().split()))
        log.unlink()
        return seconds / run.seconds / bench.cores

    share = busy_share(ours := bench.build(photos, "--store", "features", environment=clock))
    their_share = busy_share(theirs := bench.peer("features:run_loop", photos, environment=clock))
    result = f"{share:.0%}; in the loop {their_share:.0%}"
    yield Row("ViT-B/16 `features` of 400 photos: the encoder's share of the cores' time", result, "90%", share >= 0.9)
    yield Row("A loop over that encoder with a `DataLoader` against that build", versus(theirs.seconds, ours.seconds))


def follow(bench):
    run = bench.script("probes/follow.py", bench.inputs.folder("photos_5000"), bench.output)
    if not run["samples"] == run["distinct"] == len(bench.inputs.files("photos_5000")):
        raise RuntimeError(f"the loader did not give each sample once: {run}")
    yield under("First batch of `Loader(follow=True)`, started with a build of 5,000 photos", run["first_seconds"], 8)


def loader(bench):
    tars, dataset, arrays = bench.inputs.folder("tars"), bench.scratch / "tokens", bench.scratch / "arrays"
    bench.build(tars, output=dataset)
    bench.peer("loaders:run_datasets_convert", dataset, output=arrays)
    shutil.rmtree(arrays / "cache")
    epochs = (
        (dataset, lambda: bench.script("probes/epoch.py", dataset)),
        (tars, lambda: last_json(bench.peer("loaders:run_webdataset_loader", tars))),
        (arrays, lambda: last_json(bench.peer("loaders:run_datasets_loader", arrays / "saved"))),
    )
    rates = [(forget(folder) or epoch(), epoch()) for folder, epoch in epochs]
    peers = {"WebDataset and `DataLoader` on the JPEGs": 5, "`datasets` on the same arrays": 2}
    for cache, (ours, *others) in zip(("cold", "warm"), zip(*rates, strict=True), strict=True):
        for (name, target), theirs in zip(peers.items(), others, strict=True):
            yield at_least(f"`Loader` against {name}, {cache} cache", ours, theirs, target, "images a second")
