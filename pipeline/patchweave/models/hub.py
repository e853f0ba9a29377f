"""The files of a checkpoint or tokenizer, given as a folder, one of its files, or a hub name."""

import json
import re
from pathlib import Path
from typing import Any

from patchweave.errors import PatchweaveError, UsageError


def find_file(reference: str, name: str) -> Path | None:
    """None if the model has no such file. The hub is asked only about what its cache does not know."""
    local = Path(reference).expanduser()
    if local.exists():
        path = (local if local.is_dir() else local.parent) / name
        return path if path.is_file() else None
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", reference) or local.suffix in (".json", ".safetensors"):
        raise UsageError(f"{reference} is not a file, a folder or a hub name")

    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    try:
        known = try_to_load_from_cache(reference, name)
        if known is not None:
            return Path(known) if isinstance(known, str) else None
        return Path(hf_hub_download(reference, name))
    except errors.RemoteEntryNotFoundError:
        return None
    except Exception as error:  # the hub client has no common base for its own and its transport's errors
        raise HubError(
            f"cannot get {name} of {reference} from the Hugging Face hub ({type(error).__name__}). "
            "Check the name, your connection and your access, or give a local folder."
        ) from None


class HubError(PatchweaveError):
    """The hub could not say whether a file exists."""


def find_optional(reference: str, name: str) -> Path | None:
    """For files that most models lack. Offline, a cache that does not hold one is taken at its word."""
    try:
        return find_file(reference, name)
    except HubError:
        return None


def require_file(reference: str, name: str) -> Path:
    """The file that `reference` itself names, or else its file `name`."""
    local = Path(reference).expanduser()
    path = local if local.is_file() else find_file(reference, name)
    if path is None:
        raise UsageError(f"{reference} has no {name}")
    return path


def read_config(reference: str, name: str) -> dict[str, Any]:
    """Empty if the model has no such file."""
    path = find_file(reference, name)
    try:
        config = json.loads(path.read_bytes()) if path else {}
    except ValueError as error:
        raise UsageError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(config, dict):
        raise UsageError(f"{path} must hold a JSON object")
    return config
