"""A frozen vision encoder's output for each patch. Needs the `torch` extra."""

import importlib.util
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchweave.errors import PatchweaveError, UsageError
from patchweave.models import hub
from patchweave.plan.profile import Patching

_MODEL_CLASSES = {
    "vit": "ViTModel",
    "dinov2": "Dinov2Model",
    "dinov2_with_registers": "Dinov2WithRegistersModel",
    "clip": "CLIPVisionModel",
    "clip_vision_model": "CLIPVisionModel",
    "siglip": "SiglipVisionModel",
    "siglip_vision_model": "SiglipVisionModel",
}


def feature_width(reference: str, layer: int | None) -> int:
    """Checks, without importing torch, that the encoder can be run."""
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        raise UsageError("the features store needs torch and transformers; install patchweave's `torch` extra")
    config = hub.read_config(reference, "config.json")
    if config.get("model_type") not in _MODEL_CLASSES:
        raise UsageError(f"the features store needs a ViT, DINOv2, CLIP or SigLIP checkpoint, and {reference} is none")
    vision = config.get("vision_config") or config
    depth = vision.get("num_hidden_layers", 12)  # configs leave out transformers' defaults
    if layer is not None and not -depth - 1 <= layer <= depth:
        raise UsageError(f"feature_layer is {layer}, but {reference} has {depth} layers")
    return int(vision.get("hidden_size", 768))


class Encoder:
    def __init__(self, reference: str, layer: int | None, patching: Patching) -> None:
        import torch
        import transformers

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        name = _MODEL_CLASSES[hub.read_config(reference, "config.json")["model_type"]]
        folder = hub.require_file(reference, "config.json").parent if not reference.endswith(".safetensors") else None
        model = getattr(transformers, name).from_pretrained(folder or reference.rpartition("/")[0], dtype=torch.float32)
        self._device = "cuda" if torch.cuda.is_available() else "cpu"
        self._model = model.eval().to(self._device)
        self._arguments = {} if name.startswith("Dinov2") else {"interpolate_pos_encoding": True}
        self._layer, self._patch = layer, patching.patch
        self._mean, self._std = (
            torch.tensor(v, device=self._device)[:, None, None] for v in (patching.mean, patching.std)
        )
        self.batch_size = 128 if self._device == "cuda" else 8

    def encode(self, frames: NDArray[np.uint8]) -> NDArray[np.float16]:
        """(frames, height, width, 3) to (frames, patches, width), without class or register tokens."""
        import torch

        with torch.inference_mode():
            pixels = (torch.from_numpy(frames).to(self._device).permute(0, 3, 1, 2) / 255 - self._mean) / self._std
            output: Any = self._model(pixels, output_hidden_states=self._layer is not None, **self._arguments)
            states = output.last_hidden_state if self._layer is None else output.hidden_states[self._layer]
            features = states[:, -(frames.shape[1] // self._patch) * (frames.shape[2] // self._patch) :].half()
            if not features.isfinite().all():
                raise PatchweaveError("the encoder's output does not fit float16; choose another feature_layer")
            return np.asarray(features.cpu().numpy())
