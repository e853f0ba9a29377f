"""Finds the files of a checkpoint or tokenizer, given as a folder, one of its files, `name` or `name@revision`."""

import contextlib
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import huggingface_hub as client  # its parts load on first use, so workers and the loader do not pay for them

from patchweave.errors import PatchweaveError, UsageError

_HUB_NAME = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?:@(\w[\w./-]*))?")
_Answer = TypeVar("_Answer")


class HubError(PatchweaveError):
    """The hub could not be asked, or refused. That says nothing about whether a file exists."""


def find_file(reference: str, name: str) -> Path | None:
    """Return the file's local path, or None if the model has no such file. The hub is asked only what is not cached."""
    if local := _local(reference):
        path = (local if local.is_dir() else local.parent) / name
        return path if path.is_file() else None
    repository, revision = repository_of(reference)
    if cached := _ask(reference, name, lambda: client.try_to_load_from_cache(repository, name, revision=revision)):
        return Path(cached) if isinstance(cached, str) else None
    if not has_file(reference, name):
        return None
    commit = commit_of(reference)
    return Path(_ask(reference, name, lambda: client.hf_hub_download(repository, name, revision=commit)))


def has_file(reference: str, name: str) -> bool:
    """Tell whether the model has a file, without downloading it."""
    if _local(reference):
        return find_file(reference, name) is not None
    repository, commit = repository_of(reference)[0], commit_of(reference)
    return name in _ask(reference, name, lambda: _file_names(repository, commit))


def require_file(reference: str, name: str) -> Path:
    """Return the file that `reference` itself names, or else its file `name`."""
    local = _local(reference)
    path = local if local and local.is_file() else find_file(reference, name)
    if path is None:
        raise UsageError(f"{reference} has no {name}")
    return path


def read_config(reference: str, name: str) -> dict[str, Any]:
    """Read one of the model's JSON files. The result is empty if it has no such file."""
    path = find_file(reference, name)
    try:
        config = json.loads(path.read_bytes()) if path else {}
    except ValueError as error:
        raise UsageError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(config, dict):
        raise UsageError(f"{path} must hold a JSON object")
    return config


def repository_of(reference: str) -> tuple[str, str | None]:
    """Split a reference into what `from_pretrained` takes: a folder or hub name, and a revision."""
    if local := _local(reference):
        return str(local if local.is_dir() else local.parent), None
    match = _HUB_NAME.fullmatch(reference)
    if not match or reference.endswith((".json", ".safetensors", ".bin")):
        raise UsageError(f"{reference} is not a file, a folder or a hub name")
    return match[1], match[2]


def commit_of(reference: str) -> str | None:
    """Return the commit that a hub model's files come from, or None for a local one.

    A branch means the commit that the cache has for it, so that all files are of one commit.
    """
    if _local(reference):
        return None
    repository, revision = repository_of(reference)

    def resolve() -> str:
        from huggingface_hub import errors

        with contextlib.suppress(errors.RevisionResolutionError):
            return client.resolve_revision(repository, revision=revision, local_files_only=True).resolved
        return client.resolve_revision(repository, revision=revision).resolved

    return _ask(reference, "the commit", resolve)


def pinned(reference: str) -> str:
    """Return a reference that means the same files in any process: an absolute path, or `name@commit`."""
    local = _local(reference)
    return str(local.absolute()) if local else f"{repository_of(reference)[0]}@{commit_of(reference)}"


def _local(reference: str) -> Path | None:
    path = Path(reference).expanduser()
    return path if path.exists() else None


def _file_names(repository: str, commit: str | None) -> set[str]:
    """List a commit's files. The cache keeps the list, also for a snapshot of only some of them."""
    from huggingface_hub import errors
    from huggingface_hub.utils.tqdm import disable_progress_bars

    with contextlib.suppress(errors.CachedRepoTreeNotFoundError):
        return {file.path for file in client.get_cached_repo_tree(repository, revision=commit)}
    if client.is_offline_mode():  # the user says that the cache is all there is
        return set()
    with disable_progress_bars():
        client.snapshot_download(repository, revision=commit, allow_patterns=[])
    return {file.path for file in client.get_cached_repo_tree(repository, revision=commit)}


def _ask(reference: str, wanted: str, call: Callable[[], _Answer]) -> _Answer:
    try:
        return call()
    except Exception as error:  # the client has no common base for its own and its transport's errors
        status = getattr(getattr(error, "response", None), "status_code", None)
        cause = f"HTTP {status}" if status else type(error).__name__
        raise HubError(
            f"cannot get {wanted} of {reference} from the Hugging Face hub ({cause}). "
            "Check the name, your connection and your access, or give a local folder."
        ) from error
