"""The processor's configs as a dataset keeps them, so that inference can do what training did."""

import json

from patchweave.models.checkpoint import Checkpoint, Config
from patchweave.models.families import FAMILIES
from patchweave.models.family import FROM_FILE
from patchweave.plan.profile import Profile


def processor_files(profile: Profile) -> dict[str, str]:
    """Return what `AutoProcessor.from_pretrained` needs beside tokenizer.json and the chat template, by file name."""
    if not profile.checkpoint or not profile.family:
        return {}
    checkpoint, family = Checkpoint(profile.checkpoint), FAMILIES[profile.family]
    cell = profile.patch * profile.merge
    images = {"image_processor_type": family.image_processor} | checkpoint.images
    processor = checkpoint.processor | {
        "processor_class": family.processor_class,
        "image_processor": images | profile.geometry.processor_arguments(cell),
    }
    if family.video_processor and profile.video_geometry:
        videos = checkpoint.videos | profile.video_geometry.processor_arguments(cell)
        videos |= family.sampling_arguments(profile.sampling, videos)
        processor["video_processor"] = videos | {"video_processor_type": family.video_processor}
    # The class is spelt out, because transformers would otherwise choose it from the model's config.json.
    tokenizer = Checkpoint(profile.tokenizer).tokenizer | {"tokenizer_class": profile.tokenizer_class or FROM_FILE}
    return {"processor_config.json": _as_json(processor), "tokenizer_config.json": _as_json(tokenizer)}


def _as_json(config: Config) -> str:
    """Leave out the template, which has its own file, and the paths of the machine that saved the checkpoint."""
    own = ("chat_template", "name_or_path", "auto_map")
    kept = {key: value for key, value in config.items() if key not in own and not key.endswith("_file")}
    return json.dumps(kept, indent=1, sort_keys=True) + "\n"
