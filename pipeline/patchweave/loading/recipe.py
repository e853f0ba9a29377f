"""The settings that decide what each training row holds."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from patchweave.config.parsing import parse_context
from patchweave.errors import UsageError

Mix = Literal["samples", "tokens"]


@dataclass(frozen=True, slots=True)
class Recipe:
    context: int  # 0 until a dataset says what its own is
    pack: bool = False
    max_items: int | None = None
    shuffle: bool = True
    seed: int = 0
    weights: tuple[float, ...] | None = None
    mix: Mix = "samples"
    window: bool = False
    next_image_probability: float = 0

    def __post_init__(self) -> None:
        require(self.max_items is None or self.max_items > 0, "max_items must be positive")
        require(self.seed >= 0, "seed cannot be negative")
        require(0 <= self.next_image_probability <= 1, "next_image_probability must be from 0 to 1")
        require(self.mix in ("samples", "tokens"), f"mix must be samples or tokens, not {self.mix!r}")
        shares = (1,) if self.weights is None else self.weights
        require(0 < sum(shares) < math.inf and min(shares) >= 0, "weights needs a share from 0 up for each dataset")

    def with_default_context(self, context: int) -> "Recipe":
        return replace(self, context=self.context or context)


def context_of(given: int | str | None) -> int:
    """A `Recipe.context` from a number, a text such as `32k`, or None."""
    context = parse_context(given) if isinstance(given, str) else given
    require(context is None or context > 0, "context must be positive")
    return context or 0


def require(condition: object, message: str) -> None:
    if not condition:
        raise UsageError(message)
