"""What every case needs: inputs, commands to time, and a place for the results."""

import compileall
import os
import shutil
import sys
from pathlib import Path

from huggingface_hub import hf_hub_download

import patchweave
from inputs import Inputs
from measure import measure

HERE = Path(__file__).parent
TUNED_MALLOC = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**30)}
# Left alone, the peers listen on every interface, ask cloud metadata addresses and send telemetry.
_QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "ORT_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
}


class Bench:
    def __init__(self, work, media, scale, rounds, peers_python):
        self.work, self.scale, self.rounds = Path(work).absolute(), scale, rounds
        self.inputs, self.peers_python = Inputs(self.work, media, scale), peers_python
        self.output = self.work / "output"
        # As pip does for the peers, and for us unless the install is editable.
        compileall.compile_dir(Path(patchweave.__file__).parent, quiet=1)
        names = ("config.json", "preprocessor_config.json", "model.safetensors")
        (self.weights,) = {Path(hf_hub_download("google/vit-base-patch16-224", name)).parent for name in names}
        self.tokenizer = hf_hub_download("openai-community/gpt2", "tokenizer.json")
        hf_hub_download("openai-community/gpt2", "tokenizer_config.json")
        (self.work / "home").mkdir(parents=True, exist_ok=True)
        (self.work / "home/ray_bootstrap_config.yaml").write_text("{}")
        cache = os.environ.get("HF_HOME", os.path.expanduser("~/.cache/huggingface"))
        self._environment = os.environ | _QUIET | {"HOME": str(self.work / "home"), "HF_HOME": cache}

    def run(self, *command, environment=None, keep_output=False):
        if not keep_output:
            shutil.rmtree(self.output, ignore_errors=True)
        return measure(command, self._environment | (environment or {}))

    def patchweave(self, *arguments, **more):
        return self.run(sys.executable, "-m", "patchweave", *arguments, **more)

    def build(self, source, *flags):
        return self.patchweave("build", source, "-o", self.output, *flags)

    def python(self, program, **more):
        return self.run(sys.executable, "-c", program, **more)

    def peer(self, name, source, *arguments, environment=None, output=None):
        command = (self.peers_python, HERE / "peers.py", name, source, output or self.output, self.weights, *arguments)
        return self.run(*command, environment={"OMP_NUM_THREADS": "1"} | (environment or {}))

    def floor(self, race, kind, source):
        return self.run(
            sys.executable, HERE / "floor.py", race, kind, source, environment={"OPENBLAS_NUM_THREADS": "1"}
        )


def median_of(times, run):
    return sorted((run() for _ in range(times)), key=lambda measurement: measurement.seconds)[times // 2]
