FROM python:3.11.13-slim-bookworm

# A Ray head asks cloud metadata addresses who the host is, unless this file is in its home folder.
RUN useradd --create-home --uid 1000 patchweave && echo '{}' > /home/patchweave/ray_bootstrap_config.yaml
WORKDIR /app
COPY pyproject.toml README.md ./
COPY pipeline pipeline
RUN pip install --no-cache-dir ".[cluster]"
COPY jobs jobs

ENV RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9 \
    ORT_DISABLE_TELEMETRY=1 \
    HF_HUB_DISABLE_TELEMETRY=1
USER patchweave
CMD ["patchweave", "--help"]
