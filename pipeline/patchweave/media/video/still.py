"""A video's first frame, when a sample names the video as an image."""

from collections.abc import Iterator, Sequence
from typing import IO

from PIL import Image

from patchweave.media.canvas import Canvas, Pixels
from patchweave.media.drawing import whole_canvas
from patchweave.media.image.decode import draw_image
from patchweave.media.image.header import read_header
from patchweave.media.video.decode import decode_video
from patchweave.media.video.probe import Video


def decode_still(
    video: Video, file: IO[bytes], indices: Sequence[int], canvases: Sequence[Canvas]
) -> Iterator[list[Pixels]]:
    """Draw the views from one picture of the frame, which is what the `encoded` store keeps."""
    for (pixels,) in decode_video(video, file, indices, [whole_canvas(canvases, video.size)]):
        image = Image.fromarray(pixels)
        yield draw_image(image, read_header(image), canvases)
