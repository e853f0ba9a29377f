"""What every case needs: inputs, checkpoints, and commands to time."""

import compileall
import json
import os
import shutil
import sys
from pathlib import Path

from huggingface_hub import hf_hub_download

import patchweave
from inputs import Inputs
from measure import measure

HERE = Path(__file__).parent
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")
_MODEL_FILES = ("config.json", "preprocessor_config.json", "model.safetensors")
_HUB_FILES = {
    "vit": ("google/vit-base-patch16-224", _MODEL_FILES),
    "gpt2": ("openai-community/gpt2", _TOKENIZER_FILES),
    "smolvlm": (
        "HuggingFaceTB/SmolVLM-256M-Instruct",
        (*_MODEL_FILES, *_TOKENIZER_FILES, "processor_config.json", "chat_template.json", "generation_config.json"),
    ),
}
# Left alone, the peers listen on every interface, ask cloud metadata addresses and send telemetry.
_QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "ORT_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "HF_HUB_OFFLINE": "1",
}
ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
_TUNED_MALLOC = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**30)}


class Bench:
    def __init__(self, work, media, scale, rounds, peers_python, baseline=None):
        self.work = Path(work).absolute() / f"{'given' if media else 'drawn'}-{scale:g}"
        self.scale, self.rounds, self.peers_python, self.baseline = scale, rounds, peers_python, baseline
        self.inputs, self.cores = Inputs(self.work / "inputs", media, scale), len(os.sched_getaffinity(0))
        self.scratch = self.work / "scratch"
        self.output = self.scratch / "output"
        # As pip does for the peers, and for us unless the install is editable.
        for package in (Path(patchweave.__file__).parent, *([Path(baseline, "pipeline")] if baseline else [])):
            compileall.compile_dir(package, quiet=1)
        (self.work / "home").mkdir(parents=True, exist_ok=True)
        (self.work / "home/ray_bootstrap_config.yaml").write_text("{}")
        cache = os.environ.get("HF_HOME", os.path.expanduser("~/.cache/huggingface"))
        inherited = {name: value for name, value in os.environ.items() if name not in ONE_THREAD}
        self._environment = inherited | _QUIET | {"HOME": str(self.work / "home"), "HF_HOME": cache}
        self.models = fetch_models() | {"qwen": self.work / "qwen2.5-vl"}
        if not self.models["qwen"].exists():
            self.run(peers_python, HERE / "qwen_checkpoint.py", self.models["gpt2"], self.models["qwen"])

    def clear(self):
        shutil.rmtree(self.scratch, ignore_errors=True)
        self.scratch.mkdir()

    def run(self, *command, environment=None, keep_output=False, until=None):
        if not keep_output:
            shutil.rmtree(self.output, ignore_errors=True)
        return measure(command, self._environment | (environment or {}), until)

    def patchweave(self, *arguments, **more):
        return self.run(sys.executable, "-m", "patchweave", *arguments, **more)

    def build(self, source, *flags, output=None, **more):
        return self.patchweave("build", source, "-o", output or self.output, "--json", *flags, **more)

    def script(self, name, *arguments, **more):
        """Run one of our own programs, and return the JSON that it prints last."""
        return last_json(self.run(sys.executable, HERE / name, *arguments, **more))

    def peer(self, name, source, model="vit", *arguments, output=None, environment=None):
        """Run `module:function` of the folder `peers`."""
        module, function = name.split(":")
        program = (self.peers_python, HERE / f"peers/{module}.py", function)
        command = (*program, source, output or self.output, self.models[model], *arguments)
        return self.run(*command, environment=ONE_THREAD | _TUNED_MALLOC | (environment or {}))


def fetch_models():
    """Return the folder of each hub model. They are fetched ahead, since what is timed runs offline."""
    folders = {}
    for model, (repository, names) in _HUB_FILES.items():
        (folders[model],) = {Path(hf_hub_download(repository, name)).parent for name in names}
    return folders


def last_json(measurement):
    return json.loads(measurement.output.splitlines()[-1])


def median_seconds(times, run):
    return sorted(run().seconds for _ in range(times))[times // 2]


def files_in(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def size_of(folder):
    return sum(path.stat().st_size for path in files_in(folder))


def forget(folder):
    """Drop a folder's files from the page cache."""
    os.sync()
    for path in files_in(folder):
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
