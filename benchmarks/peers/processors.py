"""A vision-language model's inputs, from transformers' own processor.

What is written stays uint8, without normalising: float32 would be four times the bytes, and slower.
"""

import functools
import json
import time
from pathlib import Path

import numpy as np
import torch
from common import BATCH, CORES, MODEL, MORE, OUTPUT, SOURCE, chunks, decoded, in_pool, main, paths, save
from transformers import AutoProcessor

RAW = {"do_rescale": False, "do_normalize": False}


@functools.cache
def processor():
    return AutoProcessor.from_pretrained(MODEL)


def as_bytes(pixels):
    return pixels.to(torch.uint8).numpy()


def save_images(group):
    outputs = (processor().image_processor(decoded(path), return_tensors="pt", **RAW) for path in group)
    save(*(as_bytes(output["pixel_values"]) for output in outputs))


def run_image_pool():
    processor()
    in_pool(save_images, chunks(paths(), BATCH))


def save_video(path):
    from torchcodec.decoders import VideoDecoder
    from transformers.video_utils import VideoMetadata

    decoder, videos = VideoDecoder(path, num_ffmpeg_threads=1, seek_mode="approximate"), processor().video_processor
    metadata = VideoMetadata(total_num_frames=len(decoder), fps=decoder.metadata.average_fps)
    frames = decoder.get_frames_at(videos.sample_frames(metadata, fps=2).tolist()).data
    save(as_bytes(videos(frames, do_sample_frames=False, return_tensors="pt", **RAW)["pixel_values_videos"]))


def run_video_pool():
    processor(), __import__("torchcodec.decoders")
    in_pool(save_video, sorted(paths(), key=lambda path: -Path(path).stat().st_size))


def lines():
    return Path(SOURCE).read_text().splitlines()


def model_inputs(line, **settings):
    record = json.loads(line)
    text = processor().apply_chat_template(record["messages"], tokenize=False)
    images = [decoded(str(Path(SOURCE).parent / name)) for name in record["images"]]
    return processor()(text=[text], images=[images], return_tensors="pt", **settings)


def arrays_of(line):
    inputs = model_inputs(line, **RAW)
    return inputs["input_ids"][0].numpy().astype(np.int32), as_bytes(inputs["pixel_values"])


def save_chats(group):
    save(*(array for line in group for array in arrays_of(line)))


def run_chat_pool():
    processor()
    in_pool(save_chats, chunks(lines(), BATCH))


def run_chat_map():
    """Pixels go in as one binary cell, which Arrow writes faster than nested lists."""
    import datasets
    from datasets import List, Value

    def row(line):
        ids, pixels = arrays_of(line)
        return {"input_ids": ids, "shape": pixels.shape, "pixel_values": pixels.tobytes()}

    processor(), datasets.disable_progress_bars()
    columns = {"input_ids": List(Value("int32")), "shape": List(Value("int32")), "pixel_values": Value("large_binary")}
    datasets.Dataset.from_dict({"line": lines()}).map(
        row, input_columns="line", remove_columns="line", features=datasets.Features(columns), num_proc=CORES,
        writer_batch_size=2, cache_file_name=f"{OUTPUT}/chats.arrow", new_fingerprint="benchmark",
    )  # fmt: skip


def run_collator():
    """Print the processor seconds that a sample takes to reach `forward`'s arguments, after a first one."""
    first, *others = lines()[: int(MORE[0])]
    model_inputs(first)
    started = time.process_time()
    values = sum(model_inputs(line)["pixel_values"].numel() for line in others)
    print(json.dumps({"seconds": (time.process_time() - started) / len(others), "values": values}))


if __name__ == "__main__":
    main(globals())
