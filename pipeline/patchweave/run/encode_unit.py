"""The second task of a `features` unit: runs the encoder over its patches, on a GPU if Ray gave it one."""

import contextlib
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from msgspec.structs import replace

from patchweave.embed.features import Encoder
from patchweave.embed.patches import unpatchify
from patchweave.run.job import BuildJob
from patchweave.run.receipts import Built, publish_shard, waiting_path
from patchweave.shards.reader import MediaTable
from patchweave.shards.scratch import Scratch
from patchweave.shards.writer import MediaWriter
from patchweave.storage import files


@functools.lru_cache(maxsize=1)
def _encoder(job: BuildJob) -> Encoder:
    assert job.encoder
    return Encoder(job.encoder, job.profile.feature_layer, job.profile.patching)


def encode_unit(job: BuildJob, built: Built) -> Built:
    path, width = built.shard.files["media"].path, job.description.width
    with (
        files.local_copy(f"{job.root}/{waiting_path(path)}") as local,
        files.writing_to(job.root),
        contextlib.ExitStack() as cleanup,
    ):
        patches = MediaTable(local, "patches")
        writer, scratch = MediaWriter(job.root, "features", width), Scratch(job.root)
        cleanup.callback(writer.sink.discard)
        features = _features(job, patches)
        for row in range(len(patches)):
            record = patches.record(row)
            steps, rows, columns = record.grid
            step_bytes = 2 * rows * columns * width
            with scratch.holding(steps * step_bytes):
                for step in range(steps):
                    scratch.write(step * step_bytes, next(features))
                writer.add(record, scratch.payload(0, steps * step_bytes, []))
        shard = replace(built.shard, files=built.shard.files | {"media": writer.finish(path)})
        return publish_shard(job.root, replace(built, shard=shard, staged={path: writer.sink.path}))


def _features(job: BuildJob, patches: MediaTable) -> Iterator[Any]:
    """One frame's at a time, computed in batches that run across items."""

    def frames() -> Iterator[Any]:
        for row in range(len(patches)):
            steps, rows, columns = patches.grids[row].tolist()
            for step in patches.payload(row).data.reshape(steps, -1):
                yield unpatchify(step, (1, rows, columns), job.profile.patching)[0]

    for _, alike in itertools.groupby(frames(), key=np.shape):
        while batch := list(itertools.islice(alike, _encoder(job).batch_size)):
            yield from _encoder(job).encode(np.stack(batch))
