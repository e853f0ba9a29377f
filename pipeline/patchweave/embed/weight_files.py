"""A checkpoint's safetensors files, read without torch. Only the files that hold a wanted tensor are downloaded."""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from patchweave.errors import UsageError
from patchweave.models import hub

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_PICKLED = ("pytorch_model.bin", "pytorch_model.bin.index.json")
_CONVERT = (
    "has only pickled (.bin) weights, and loading those can run code. If you trust them, convert them with "
    "`AutoModel.from_pretrained(NAME).save_pretrained(FOLDER)` and give that folder, "
    "or give NAME@refs/pr/N for a conversion on the hub."
)


def is_of_vision_side(name: str) -> bool:
    """Tell whether a vision-language model's tensor belongs to its vision tower or connector."""
    return any(word in name for word in ("vision", "visual", "connector", "projector", "image_newline"))


class WeightFiles:
    def __init__(self, reference: str) -> None:
        self.reference = reference
        own = Path(reference).expanduser()
        if own.is_file() and own.suffix in (".bin", ".pt", ".pth"):
            raise UsageError(f"{reference} {_CONVERT}")
        self._single = own if own.is_file() and own.suffix != ".json" else hub.find_file(reference, _SINGLE)
        self._files: dict[str, str] = {} if self._single else hub.read_config(reference, _INDEX).get("weight_map", {})
        if not self._single and not self._files:
            is_pickled = any(hub.has_file(reference, name) for name in _PICKLED)
            raise UsageError(f"{reference} {_CONVERT if is_pickled else 'has no safetensors weights'}")
        self.names: list[str] = self._open(self._single).keys() if self._single else list(self._files)

    def paths(self, names: Iterable[str]) -> list[Path]:
        """Return the files that hold those tensors."""
        if self._single:
            return [self._single]
        wanted = {name: hub.find_file(self.reference, name) for name in sorted({self._files[name] for name in names})}
        if missing := [name for name, path in wanted.items() if path is None]:
            raise UsageError(f"{self.reference} has no {missing[0]}")
        return [path for path in wanted.values() if path]

    def read(self, name: str) -> NDArray[np.float32]:
        with self._open(*self.paths([name])) as file:
            if file.get_slice(name).get_dtype() == "BF16":
                import ml_dtypes  # noqa: F401  # teaches NumPy bfloat16, and is slow to load
            return np.asarray(file.get_tensor(name), np.float32)

    def sha256(self, names: Iterable[str] | None = None) -> str:
        """Hash the files that hold those tensors, or all files."""
        digest = hashlib.sha256()
        for path in self.paths(self.names if names is None else names):
            with path.open("rb") as file:
                hashlib.file_digest(file, lambda: digest)
        return digest.hexdigest()

    def _open(self, path: Path) -> Any:
        try:
            return safe_open(path, "np")
        except SafetensorError as error:
            raise UsageError(f"{self.reference} is not a readable safetensors checkpoint: {error}") from None
