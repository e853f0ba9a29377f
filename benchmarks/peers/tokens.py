"""Pictures and clips to ViT tokens, as other tools do it. Each imports only the libraries that it needs."""

import functools
import math
import os

import numpy as np
import torch
from common import BATCH, CORES, MODEL, MORE, NAME, OUTPUT, chunks, decoded, in_pool, main, paths, save
from safetensors import safe_open
from torchvision.transforms.v2 import functional


@functools.cache
def weights():
    torch.set_num_threads(1)
    with safe_open(f"{MODEL}/model.safetensors", "pt") as file:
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
    return functional.resize(pixels, [224, 224], antialias=True)


def load_image(data):
    return resized(decoded(data))[None]


def load_drafted(path):
    from PIL import Image

    image = Image.open(path)
    image.draft("RGB", (448, 448))
    return resized(torch.from_numpy(np.array(image.convert("RGB"))).permute(2, 0, 1))[None]


def load_video(path):
    from torchcodec.decoders import VideoDecoder

    decoder = VideoDecoder(path, num_ffmpeg_threads=1, seek_mode="approximate")
    seconds = decoder.metadata.duration_seconds
    times = np.arange(int(MORE[0])) * seconds / int(MORE[0]) if MORE else np.arange(math.ceil(seconds - 1e-3))
    times = times + decoder.metadata.begin_stream_seconds
    return torch.cat([resized(decoder.get_frames_played_at(list(part)).data) for part in chunks(times.tolist(), BATCH)])


def tokens_of(group):
    load = load_video if group[0].endswith(".mp4") else load_drafted if NAME == "run_pool_draft" else load_image
    return embed(torch.cat(list(map(load, group))))


def build_group(group):
    save(tokens_of(group))


def run_pool():
    videos = [path for path in paths() if path.endswith(".mp4")]
    if videos:
        __import__("torchcodec.decoders")
    weights()
    in_pool(build_group, [*chunks(videos, 1), *chunks((path for path in paths() if not path.endswith(".mp4")), BATCH)])


def run_pool_draft():
    run_pool()


def ray_batch(batch):
    for group in chunks(batch["item"].tolist(), 1 if batch["item"][0].endswith(".mp4") else BATCH):
        build_group(group)
    return {"done": np.ones(len(batch["item"]), bool)}


def run_ray_data():
    """Paths in and files out inside one fused stage, so that no pixels cross the object store."""
    import ray

    os.environ["PYTHONPATH"] = os.path.dirname(os.path.abspath(__file__))
    import tokens

    ray.init("local", include_dashboard=False, log_to_driver=False, num_cpus=CORES, resources={"TPU": 0})
    ray.data.DataContext.get_current().enable_progress_bars = False
    ray.data.from_items(paths(), override_num_blocks=16 * CORES).map_batches(
        tokens.ray_batch, batch_size=None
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

    processor = ViTImageProcessor.from_pretrained(MODEL)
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

    tokenizer = Tokenizer.from_file(f"{MORE[0]}/tokenizer.json")
    for group in chunks(webdataset.WebDataset(path, shardshuffle=False), BATCH):
        ids = [np.array(tokenizer.encode(sample["txt"].decode()).ids) for sample in group]
        save(embed(torch.cat([load_image(sample["jpg"]) for sample in group])), np.concatenate(ids))


def run_tar_pool():
    __import__("webdataset"), weights()
    in_pool(build_tar, paths())


def read_metadata(group):
    from torchcodec.decoders import VideoDecoder

    found = (VideoDecoder(path, seek_mode="approximate").metadata for path in group)
    return [(entry.width, entry.height, entry.num_frames, entry.average_fps) for entry in found]


def run_metadata_pool():
    __import__("torchcodec.decoders")
    in_pool(read_metadata, chunks(paths(), 50))


if __name__ == "__main__":
    main(globals())
