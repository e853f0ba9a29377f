import os
import signal

import pytest
from hypothesis import settings

# For the Ray clusters, peers and S3 clients that tests start themselves. The product sets its own.
os.environ.update(
    RAY_USAGE_STATS_ENABLED="0",
    RAY_USAGE_STATS_REPORT_URL="http://127.0.0.1:9",
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    ORT_DISABLE_TELEMETRY="1",
    DO_NOT_TRACK="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    AWS_EC2_METADATA_DISABLED="true",
)
# A run started in the background ignores Ctrl-C, and the builds that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def default_models():
    """Downloaded first, so that no test depends on which ran before it."""
    from huggingface_hub import snapshot_download

    from support import GPT2, VIT

    snapshot_download(VIT, allow_patterns=["*.json", "model.safetensors"])
    snapshot_download(GPT2, allow_patterns=["tokenizer.json", "tokenizer_config.json"])


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    """An S3 server. There is one for the whole run, since a process keeps its clients."""
    from services import s3_server

    with s3_server(tmp_path_factory.mktemp("store")) as service:
        yield service
