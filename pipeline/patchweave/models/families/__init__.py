"""The families of vision-language models. To add one, write its file and name it here."""

from patchweave.models.families.anyres import LlavaNext, LlavaOnevision
from patchweave.models.families.gemma import Gemma3
from patchweave.models.families.internvl import InternVL
from patchweave.models.families.llava import Llava
from patchweave.models.families.pixtral import Mistral3, Pixtral
from patchweave.models.families.qwen import Qwen2, Qwen3, Qwen25, Qwen35
from patchweave.models.families.smolvlm import Idefics3, SmolVLM2
from patchweave.models.family import Family

_ALL = (
    Qwen2,
    Qwen25,
    Qwen3,
    Qwen35,
    Llava,
    LlavaNext,
    LlavaOnevision,
    InternVL,
    Gemma3,
    Idefics3,
    SmolVLM2,
    Pixtral,
    Mistral3,
)

FAMILIES: dict[str, Family] = {family.profile.name: family() for family in _ALL}
