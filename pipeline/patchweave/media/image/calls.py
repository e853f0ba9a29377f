"""Turns a picture library's failure into a rejection, without hiding a bug of ours."""

import re
from collections.abc import Callable
from typing import Any, TypeVar

from PIL import Image

from patchweave.errors import PatchweaveError, SampleError

_Result = TypeVar("_Result")
_UNSUPPORTED = re.compile(
    r"(?i)unsupported|not (supported|implemented|available)|cannot handle|no decoding plugin|requires the"
)


def call_decoder(function: Callable[..., _Result], *arguments: Any) -> _Result:
    """Call a library's function that reads the file, and reject the sample if it fails."""
    try:
        return function(*arguments)
    except (PatchweaveError, MemoryError):  # the storage's or the machine's fault
        raise
    except Image.DecompressionBombError:
        raise SampleError("limit", "its size is past max_image_pixels") from None
    except Exception as error:  # on bad bytes Pillow's plugins raise nearly every built-in type
        raise rejection_for(error) from None


def rejection_for(error: Exception) -> SampleError:
    """Tell an unsupported file from a damaged one. The libraries say which only in their messages."""
    if _UNSUPPORTED.search(str(error)):
        return SampleError("unsupported", f"this kind of image is not supported ({error})")
    return SampleError("damaged", f"the image is truncated or damaged ({error})")
