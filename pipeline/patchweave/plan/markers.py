"""The tokens around an item's visual tokens. A family with a form of its own has a subclass in its file."""

import functools
import re
from collections.abc import Callable
from typing import ClassVar, Literal, NamedTuple

from msgspec import Struct

from patchweave.plan.geometry import Shape
from patchweave.samples import Kind

# A tag, a run of newlines, a digit, a word or some punctuation: what most tokenizers make one token of.
_LIKELY_TOKEN = re.compile(r"<[a-z][\w-]*>|\n+|\d| ?[^\W\d]+| ?[^\w\s]+|\s")


class Showing(NamedTuple):
    """What the markers are told about an item."""

    kind: Kind
    shape: Shape
    visual_tokens: int
    step_times: tuple[float, ...]  # in seconds, one for each time step
    seconds: float


class Spelling(NamedTuple):
    """An item as the model's processor writes it. A number is that many placeholders, and a string is tokenised.

    `lead` and `trail` are the ends that can share a token with the text beside the item, as two newlines do with a
    third. They depend only on the item's kind, so a conversation is tokenised once, whatever its items' plans.
    """

    body: list[str | int]
    lead: str = ""
    trail: str = ""

    def marker_tokens(self, count: Callable[[str], int]) -> int:
        return sum(count(piece) for piece in (self.lead, *self.body, self.trail) if piece and isinstance(piece, str))


class Markers(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The control tokens of a sequence, by name. Datasets store these fields, so they are part of the format."""

    other_tags: ClassVar[str] = "(?!)"  # a pattern for the markers that no field names
    video_template: ClassVar[str | None] = None  # what the processor renders any conversation with a video by

    bos: bool = False
    eos: bool = True
    chunk_end: str | None = None  # before every item that follows text, and at the end
    around: str | None = None  # on both sides of each item; neighbouring items share one
    before: tuple[str, ...] = ()
    after: tuple[str, ...] = ()
    image: str = "<image>"  # one for each visual token
    video: str | None = None
    # `step` wraps every time step of a video, and `timed-step` also says its time.
    wrap: Literal["item", "step", "timed-step"] = "item"

    @property
    def tokens(self) -> list[str]:
        """Every marker that must be one token, in the order in which missing ones get their ids."""
        named = (self.around, *self.before, self.chunk_end, self.image, self.video, *self.after)
        return [token for token in named if token]

    @property
    def has_text(self) -> bool:
        """Whether a spelling can hold more than those tokens, so that its length depends on the tokenizer."""
        return self.wrap == "timed-step" or type(self).spell is not Markers.spell

    def in_template(self, kind: Kind) -> str:
        """Return what the model's chat template writes where an item goes."""
        return "".join((*self.before, self.placeholder(kind), *self.after))

    def placeholder(self, kind: Kind) -> str:
        return (self.video if kind == "video" else None) or self.image

    def spell(self, item: Showing) -> Spelling:
        if self.wrap == "item":
            return Spelling([*self.before, item.visual_tokens, *self.after])
        step: list[str | int] = [*self.before, item.visual_tokens // len(item.step_times), *self.after]
        if self.wrap == "step" or item.kind == "image":
            return Spelling(step * len(item.step_times))
        labels = [f"<{seconds:.1f} seconds>" for seconds in item.step_times]
        labels[0] = labels[0].removeprefix("<")
        return Spelling([piece for label in labels for piece in (label, *step)], lead="<")

    def likely_tokens(self, piece: str) -> int:
        """Count a piece of a spelling without a tokenizer."""
        return 1 if piece in self.before or piece in self.after else _likely_tokens(piece)


@functools.lru_cache(maxsize=4096)
def _likely_tokens(text: str) -> int:
    return len(_LIKELY_TOKEN.findall(text))
