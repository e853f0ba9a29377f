"""The same work as other tools do it. Runs in the peers' own environment: peers.py NAME SOURCE OUTPUT WEIGHTS [FRAMES]

They do less than a build: no budget, colour management, hashing, resuming or syncing.
"""

import functools
import itertools
import math
import multiprocessing
import os
import sys
import time
import uuid
from pathlib import Path

import numpy as np
import torch

NAME, SOURCE, OUTPUT, WEIGHTS, *REST = (
    sys.argv[1:] if __name__ == "__main__" else os.environ["PEER_ARGUMENTS"].split("\n")
)
CORES = len(os.sched_getaffinity(0))
BATCH = 16


def paths():
    return sorted(map(str, Path(SOURCE).iterdir()))


def chunks(values, size):
    values = iter(values)
    return iter(lambda: list(itertools.islice(values, size)), [])


@functools.cache
def weights():
    from safetensors import safe_open

    torch.set_num_threads(1)
    with safe_open(f"{WEIGHTS}/model.safetensors", "pt") as file:
        names = ("patch_embeddings.projection.weight", "patch_embeddings.projection.bias", "position_embeddings")
        kernel, bias, positions = (file.get_tensor(f"vit.embeddings.{name}") for name in names)
    return kernel.flatten(1), bias, positions[:, 1:]


@torch.inference_mode()
def project(pixels):
    """Normalised (n, 3, 224, 224) to float16 tokens."""
    kernel, bias, positions = weights()
    patches = pixels.reshape(-1, 3, 14, 16, 14, 16).permute(0, 2, 4, 1, 3, 5).reshape(-1, 196, 768)
    return torch.nn.functional.linear(patches, kernel, bias).add_(positions).half().numpy()


def embed(pixels):
    return np.concatenate([project(batch.float().mul_(2 / 255).sub_(1)) for batch in pixels.split(BATCH)])


def resized(pixels):
    from torchvision.transforms.v2 import functional

    return functional.resize(pixels, [224, 224], antialias=True)


def load_image(data):
    from torchvision import io

    encoded = io.read_file(data) if isinstance(data, str) else torch.frombuffer(bytearray(data), dtype=torch.uint8)
    return resized(io.decode_image(encoded, io.ImageReadMode.RGB, apply_exif_orientation=True))[None]


def load_drafted(path):
    from PIL import Image

    image = Image.open(path)
    image.draft("RGB", (448, 448))
    return resized(torch.from_numpy(np.array(image.convert("RGB"))).permute(2, 0, 1))[None]


def load_video(path):
    from torchcodec.decoders import VideoDecoder

    decoder = VideoDecoder(path, num_ffmpeg_threads=1, seek_mode="approximate")
    seconds = decoder.metadata.duration_seconds
    times = np.arange(int(REST[0])) * seconds / int(REST[0]) if REST else np.arange(math.ceil(seconds - 1e-3))
    times = times + decoder.metadata.begin_stream_seconds
    return torch.cat([resized(decoder.get_frames_played_at(list(part)).data) for part in chunks(times.tolist(), BATCH)])


def tokens_of(group):
    load = load_video if group[0].endswith(".mp4") else load_drafted if NAME == "pool-draft" else load_image
    return embed(torch.cat(list(map(load, group))))


def save(*arrays):
    with open(f"{OUTPUT}/{uuid.uuid4().hex}.npy", "wb") as file:
        for array in arrays:
            np.save(file, array)


def build_group(group):
    save(tokens_of(group))


def in_pool(function, work):
    with multiprocessing.get_context("fork").Pool(CORES) as pool:
        return list(pool.imap_unordered(function, work))


def run_pool():
    """Everything is loaded before forking, so that workers start at no cost."""
    videos = [path for path in paths() if path.endswith(".mp4")]
    __import__("torchvision.transforms.v2")
    if videos:
        __import__("torchcodec.decoders")
    weights()
    in_pool(build_group, [*chunks(videos, 1), *chunks((path for path in paths() if not path.endswith(".mp4")), BATCH)])


def ray_batch(batch):
    for group in chunks(batch["item"].tolist(), 1 if batch["item"][0].endswith(".mp4") else BATCH):
        build_group(group)
    return {"done": np.ones(len(batch["item"]), bool)}


def run_ray_data():
    """Paths in and files out inside one fused stage, so that no pixels cross the object store."""
    import ray

    os.environ["PEER_ARGUMENTS"] = "\n".join(sys.argv[1:])
    os.environ["PYTHONPATH"] = os.path.dirname(os.path.abspath(__file__))
    import peers

    ray.init("local", include_dashboard=False, log_to_driver=False, num_cpus=CORES)
    ray.data.DataContext.get_current().enable_progress_bars = False
    ray.data.from_items(paths(), override_num_blocks=16 * CORES).map_batches(
        peers.ray_batch, batch_size=None
    ).materialize()


def run_daft():
    import daft
    from daft import functions

    @daft.func.batch(return_dtype=daft.DataType.bool(), batch_size=BATCH)
    def embed_and_save(images):
        save(embed(torch.from_numpy(np.stack(images.to_pylist())).permute(0, 3, 1, 2)))
        return [True] * len(images)

    weights()
    frame = daft.from_pydict({"path": paths()}).into_batches(4 * BATCH)
    images = functions.resize(functions.decode_image(functions.download(frame["path"]), mode="RGB"), 224, 224)
    frame.select(embed_and_save(images)).collect()


def run_datasets():
    import datasets
    from transformers import ViTImageProcessor

    processor = ViTImageProcessor.from_pretrained(WEIGHTS)
    weights()
    datasets.disable_progress_bars()

    def tokens(batch):
        pixels = processor([image.convert("RGB") for image in batch["image"]], return_tensors="pt")["pixel_values"]
        return {"tokens": project(pixels)}

    table = datasets.Dataset.from_dict({"image": paths()}).cast_column("image", datasets.Image())
    features = datasets.Features({"tokens": datasets.Array2D((196, 768), "float16")})
    table.map(
        tokens, batched=True, batch_size=BATCH, writer_batch_size=BATCH, num_proc=CORES, remove_columns=["image"],
        features=features, cache_file_name=f"{OUTPUT}/tokens.arrow", new_fingerprint="benchmark",
    )  # fmt: skip


def build_tar(path):
    import webdataset
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(REST[0])
    for group in chunks(webdataset.WebDataset(path, shardshuffle=False), BATCH):
        ids = [np.array(tokenizer.encode(sample["txt"].decode()).ids) for sample in group]
        save(embed(torch.cat([load_image(sample["jpg"]) for sample in group])), np.concatenate(ids))


def run_tar_pool():
    __import__("torchvision.transforms.v2"), __import__("webdataset"), weights()
    in_pool(build_tar, paths())


@functools.cache
def qwen_processor():
    from transformers import Qwen2VLImageProcessor

    torch.set_num_threads(1)
    # Without normalising, so that it writes the same bytes that we do and not four times as many.
    return Qwen2VLImageProcessor(
        size={"shortest_edge": 3136, "longest_edge": 12_845_056}, do_rescale=False, do_normalize=False
    )


def qwen_group(group):
    from torchvision import io

    images = (io.decode_image(path, io.ImageReadMode.RGB, apply_exif_orientation=True) for path in group)
    save(*(qwen_processor()(image, return_tensors="pt")["pixel_values"].to(torch.uint8).numpy() for image in images))


def run_qwen_processor():
    qwen_processor()
    in_pool(qwen_group, chunks(paths(), BATCH))


def read_metadata(group):
    from torchcodec.decoders import VideoDecoder

    found = (VideoDecoder(path, seek_mode="approximate").metadata for path in group)
    return [(entry.width, entry.height, entry.num_frames, entry.average_fps) for entry in found]


def run_metadata_pool():
    __import__("torchcodec.decoders")
    in_pool(read_metadata, chunks(paths(), 50))


def time_epoch(make_loader, key):
    """Loaders are timed from construction to the last batch, because a training job pays for its imports once."""
    started = time.perf_counter()
    images = sum(len(batch[key]) for batch in make_loader())
    print(images, time.perf_counter() - started)


def run_webdataset_loader():
    import webdataset

    __import__("torchvision.transforms.v2")

    def make():
        stream = (
            webdataset.WebDataset(paths(), shardshuffle=4)
            .shuffle(1000)
            .map(lambda s: (load_image(s["jpg"])[0], s["txt"]))
        )
        return torch.utils.data.DataLoader(stream.batched(32), None, num_workers=CORES)

    time_epoch(make, 0)


def run_datasets_convert():
    import datasets
    import pyarrow

    def rows():
        for path in sorted(Path(SOURCE, "media").iterdir()):
            for batch in pyarrow.ipc.open_file(path).read_all()["tokens"].chunks:
                yield from ({"tokens": t} for t in batch.flatten().flatten().to_numpy().reshape(-1, 196, 768))

    features = datasets.Features({"tokens": datasets.Array2D((196, 768), "float16")})
    datasets.Dataset.from_generator(rows, features, f"{OUTPUT}/cache", writer_batch_size=32).save_to_disk(
        f"{OUTPUT}/saved"
    )


def run_datasets_loader():
    """Straight from Arrow to NumPy, which is faster than its own numpy and torch formats."""
    import datasets

    def make():
        table = datasets.load_from_disk(SOURCE).shuffle(0, keep_in_memory=True).with_format("arrow")
        for batch in table.iter(32):
            parts = [chunk.storage.flatten().flatten().to_numpy() for chunk in batch["tokens"].chunks]
            yield {"tokens": np.concatenate(parts).reshape(-1, 196, 768)}

    time_epoch(make, "tokens")


if __name__ == "__main__":
    os.makedirs(OUTPUT, exist_ok=True)
    globals()["run_" + NAME.removesuffix("-draft").replace("-", "_")]()
