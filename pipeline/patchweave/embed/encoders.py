"""Runs the frozen vision side of a checkpoint, on a GPU if this process has one. Needs the `torch` extra."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from safetensors import safe_open

from patchweave.embed.weight_files import WeightFiles, is_of_vision_side
from patchweave.errors import PatchweaveError, UsageError
from patchweave.models import hub
from patchweave.plan.profile import Patching

Halves = NDArray[np.float16]


class PatchEncoder:
    """A vision encoder such as ViT, DINOv2, CLIP or SigLIP."""

    def __init__(self, reference: str, class_name: str, layer: int | None, patching: Patching) -> None:
        model_class, weights = getattr(transformers, class_name), WeightFiles(reference)
        config = model_class.config_class.from_pretrained(_config_folder(reference))
        self._model, _ = _load(model_class, config, weights, weights.names)
        self._arguments = {} if class_name.startswith("Dinov2") else {"interpolate_pos_encoding": True}
        self._layer, self._patch, device = layer, patching.patch, self._model.device
        self._mean, self._std = (torch.tensor(v, device=device)[:, None, None] for v in (patching.mean, patching.std))
        self.batch_size = 128 if device.type == "cuda" else 8

    def encode(self, frames: NDArray[np.uint8]) -> Halves:
        """Turn (frames, height, width, 3) into (frames, patches, width), without class or register tokens."""
        with torch.inference_mode():
            pixels = torch.from_numpy(frames).to(self._model.device).permute(0, 3, 1, 2) / 255
            wants_layer = self._layer is not None
            output = self._model((pixels - self._mean) / self._std, output_hidden_states=wants_layer, **self._arguments)
            states = output.hidden_states[self._layer] if wants_layer else output.last_hidden_state
            patches = (frames.shape[1] // self._patch) * (frames.shape[2] // self._patch)
            return _as_halves(states[:, -patches:], "choose another feature_layer")


class ConnectorEncoder:
    """A vision-language model's vision tower and connector, with an empty language model."""

    def __init__(self, reference: str) -> None:
        weights, config = WeightFiles(reference), transformers.AutoConfig.from_pretrained(_config_folder(reference))
        config.get_text_config().update({"num_hidden_layers": 0, "vocab_size": 1, "pad_token_id": None})
        names = list(filter(is_of_vision_side, weights.names))
        self._model, missing = _load(transformers.MODEL_MAPPING[type(config)], config, weights, names)
        # A tower's pooling head is often left out, and no connector reads it.
        if lacking := sorted(name for name in missing if is_of_vision_side(name) and ".head." not in name):
            raise UsageError(f"{reference} lacks weights of its vision side, such as {lacking[0]}")

    def encode(self, arguments: Mapping[str, NDArray[Any]]) -> Halves:
        """Turn `forward`'s pixel arguments into (visual tokens, width). Deeper levels follow along the width."""
        model = self._model
        encode = model.get_video_features if "pixel_values_videos" in arguments else model.get_image_features
        with torch.inference_mode():
            tensors = {name: torch.from_numpy(array).to(model.device) for name, array in arguments.items()}
            output = encode(**tensors, return_dict=True)
            levels = [output.pooler_output, *(output.get("deepstack_features") or ())]
            rows = [torch.cat([part.reshape(-1, part.shape[-1]) for part in level]) for level in levels]
            return _as_halves(torch.cat(rows, dim=1), "use --store encoded")


def _config_folder(reference: str) -> str:
    path = hub.find_file(reference, "config.json")
    assert path  # the driver has read it
    return str(path.parent)


def _load(model_class: Any, config: Any, weights: WeightFiles, names: Collection[str]) -> tuple[Any, set[str]]:
    """Make a model from only these tensors. Return it with the names of the parameters that they did not fill."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    state: dict[str, torch.Tensor] = {}
    for path in weights.paths(names):
        with safe_open(path, "pt") as file:
            state |= {name: file.get_tensor(name) for name in set(names).intersection(file.keys())}
    model, report = model_class.from_pretrained(
        None, config=config, state_dict=state, dtype=torch.float32, output_loading_info=True
    )
    return model.eval().to("cuda" if torch.cuda.is_available() else "cpu"), set(report["missing_keys"])


def _as_halves(features: torch.Tensor, advice: str) -> Halves:
    halves = features.half()
    if not halves.isfinite().all():
        raise PatchweaveError(f"the encoder's output does not fit float16; {advice}")
    return np.asarray(halves.cpu().numpy())
