# `make cluster` writes random secrets to .env and starts this. See docs/clusters.md.
name: patchweave

x-keys: &keys
  AWS_ACCESS_KEY_ID: ${PATCHWEAVE_S3_KEY:?run make .env first}
  AWS_SECRET_ACCESS_KEY: ${PATCHWEAVE_S3_SECRET:?run make .env first}

x-ray: &ray
  build: .
  init: true
  shm_size: 1gb
  environment:
    <<: *keys
    AWS_ENDPOINT_URL: http://store:8333
    AWS_REGION: us-east-1
    AWS_EC2_METADATA_DISABLED: "true"
    RAY_AUTH_MODE: token
    RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?run make .env first}
    RAY_USAGE_STATS_ENABLED: "0"
    RAY_USAGE_STATS_REPORT_URL: http://127.0.0.1:9

services:
  store:
    image: chrislusf/seaweedfs:4.18
    user: seaweed
    # Only the S3 port checks keys, so the others stay inside the container.
    command: >-
      server -dir=/data -ip=127.0.0.1 -s3 -s3.ip.bind=0.0.0.0 -s3.port.iceberg=0
      -master.telemetry=false -master.peers=none -master.volumeSizeLimitMB=1024 -volume.max=0
    environment: *keys
    ports: ["127.0.0.1:8333:8333"]
    volumes: ["store:/data"]
    healthcheck:
      test: [CMD, wget, -qO-, "http://127.0.0.1:8333/status"]
      interval: 5s
      retries: 24

  head:
    <<: *ray
    command: >-
      ray start --block --head --port=6379 --num-cpus=0 --object-store-memory=500000000
      --dashboard-host=0.0.0.0 --disable-usage-stats
    ports: ["127.0.0.1:8265:8265"]
    healthcheck:
      test: [CMD, ray, health-check, --address=127.0.0.1:6379]
      interval: 10s
      retries: 12

  worker:
    <<: *ray
    command: ray start --block --address=head:6379 --object-store-memory=500000000 --disable-usage-stats
    restart: on-failure
    deploy:
      replicas: 2
    depends_on:
      head: {condition: service_healthy}
    healthcheck:
      test: [CMD, python, -c, "import psutil; assert 'raylet' in [p.name() for p in psutil.process_iter()]"]
      interval: 10s
      retries: 12

  demo:
    <<: *ray
    command: ray job submit --address=http://head:8265 --working-dir=jobs -- python demo.py s3://patchweave/demo
    depends_on:
      store: {condition: service_healthy}
      worker: {condition: service_healthy}

volumes:
  store:
