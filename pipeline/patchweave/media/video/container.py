"""Opens a video so that it can reach nothing but its own bytes, and reads its packets."""

import itertools
from collections.abc import Iterator
from typing import IO, Any

import av
from av.stream import Disposition

from patchweave import watchdog
from patchweave.errors import SampleError
from patchweave.media.signatures import HEAD_BYTES, is_mp4, why_unreadable

# No protocol is called `none`, and no format on this list follows references to other files.
_SEALED = {"protocol_whitelist": "none", "format_whitelist": "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg"}
_NO_PROBING = {"codec_whitelist": "none", "probesize": "32", "analyzeduration": "1", "fpsprobesize": "0"}


def open_container(file: IO[bytes], max_pixels: int) -> Any:
    file.seek(0)
    head = file.read(HEAD_BYTES)
    file.seek(0)
    # Opening normally reads and decodes packets to learn about each stream. An MP4's header has already said it all.
    name, probing = ("mov", _NO_PROBING) if is_mp4(head) else (None, _pixel_limit(max_pixels))
    try:
        return av.open(_Nameless(file), "r", name, probing, _SEALED, metadata_errors="replace")
    except (av.FFmpegError, OSError, ValueError):
        raise why_unreadable(head, "MP4, MOV, MKV, WebM, AVI, MPEG-TS, MPEG-PS, FLV, WMV, Ogg") from None


def damaged(error: av.FFmpegError) -> SampleError:
    return SampleError("damaged", f"the video is damaged ({error.strerror})")


def seek(container: Any, stream: Any, time: int) -> bool:
    """Move to the keyframe before a time, and tell whether FFmpeg could."""
    try:
        container.seek(time, stream=stream)
    except av.FFmpegError:
        return False
    return True


class _Nameless:
    """Hides a file's name, which FFmpeg would take as a hint of its format."""

    def __init__(self, file: IO[bytes]) -> None:
        self.read, self.tell, self._seek = file.read, file.tell, file.seek

    def seek(self, offset: int, whence: int = 0) -> int:
        try:
            return self._seek(offset, whence)
        except (OSError, ValueError, OverflowError):  # a damaged index can point anywhere
            return -1


def main_stream(container: Any) -> Any:
    """Choose as players do: the first stream marked default, or else the first. Cover art does not count."""
    streams = [stream for stream in container.streams.video if not stream.disposition & Disposition.attached_pic]
    if not streams:
        raise SampleError("unsupported", "it has no video stream" + (", only audio" if container.streams.audio else ""))
    streams = [stream for stream in streams if stream.codec_context is not None and stream.time_base]
    if not streams:
        raise SampleError("unsupported", "its video codec is not supported; convert it to H.264")
    return max(streams, key=lambda s: (s.frames != 1, bool(s.disposition & Disposition.default)))


def is_matroska(container: Any) -> bool:
    return bool(container.format.name.startswith("matroska"))


def limited(decoder: Any, max_pixels: int) -> Any:
    decoder.thread_count = 1  # the job is already spread over every core
    decoder.options = _pixel_limit(max_pixels)
    return decoder


def _pixel_limit(max_pixels: int) -> dict[str, str]:
    return {"max_pixels": str(min(max_pixels, 2**31 - 1))}  # the most that FFmpeg's option takes


def packets_of(container: Any, stream: Any) -> Iterator[Any]:
    packets = container.demux(stream)
    for count in itertools.count():
        try:
            packet = next(packets)
        except (StopIteration, IndexError):  # after the last packet, PyAV fails on a stream that appeared mid-file
            return
        except av.FFmpegError as error:
            raise damaged(error) from None
        if count % 64 == 0:
            watchdog.progress()
        if packet.size:
            yield packet


def from_first_key(container: Any, stream: Any) -> Iterator[Any]:
    """Skip the packets that a capture may start with, which nothing can decode."""
    return itertools.dropwhile(lambda packet: not packet.is_keyframe, packets_of(container, stream))


def refuse_truncated(head: bytes, size: int) -> None:
    """Reject a Matroska or AVI file that is shorter than it states. FFmpeg would play it without complaint."""
    declared = 0
    if head.startswith(b"RIFF") and (length := int.from_bytes(head[4:8], "little")) != 2**32 - 1:
        declared = length + 8
    elif head.startswith(b"\x1aE\xdf\xa3") and 0 < (start := head.find(b"\x18S\x80g") + 4) - 4 < len(head) - 12:
        width = 9 - head[start].bit_length()
        unknown = 2 ** (7 * width) - 1  # as live recordings write it
        if (length := int.from_bytes(head[start : start + width]) & unknown) != unknown:
            declared = start + width + length
    if declared > size + 1:  # some writers count a final padding byte that they leave out
        raise SampleError(
            "damaged", f"the video is truncated: it has {size:,} of the {declared:,} bytes that its header gives"
        )
