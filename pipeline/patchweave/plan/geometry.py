"""Rules that turn a picture's size into views and a token count. A family with tiles has its rule in its own file.

The arithmetic follows each model's processor operation by operation, in doubles: exact arithmetic gives other
answers for some sizes.
"""

import math
from collections.abc import Iterable
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from msgspec import Meta, Struct
from msgspec.structs import replace

from patchweave.errors import SampleError

Whole = Annotated[int, Meta(gt=0, lt=2**40)]
Pad = Literal["mean", "black", "square"]


class Placement(Struct, frozen=True):
    """The picture is scaled to width x height, and the grid starts at (left, top) of it. Negative offsets pad."""

    width: int
    height: int
    left: int = 0
    top: int = 0


class View(Struct, frozen=True):
    """One grid of patches over a picture, such as a tile or the overview."""

    rows: int
    columns: int
    placement: Placement
    via: tuple[tuple[int, int], ...] = ()  # widths and heights that the picture is resized through first
    # What lies outside the picture. `square` pads it with the mean colour first, and then scales the whole square.
    pad: Pad = "mean"


class Shape(Struct, frozen=True):
    """One picture, or one time step of a video. Only the rules that we can build give views."""

    tokens: int
    views: tuple[View, ...] = ()
    arrangement: tuple[int, int] = (1, 1)  # rows and columns of whatever the model's markers separate
    closing_tokens: int = 0  # visual tokens that come once, after the last step


class Sizes(NamedTuple):
    """What a rule is given: the picture's size as displayed, the model's patches, and a video's sampled frames."""

    width: int
    height: int
    patch: int
    merge: int
    frames: int = 1
    temporal: int = 1

    @property
    def cell(self) -> int:
        """The side of one token, in pixels."""
        return self.patch * self.merge


class Rule(Struct, frozen=True, kw_only=True, tag_field="rule", forbid_unknown_fields=True):
    """How a model sizes a picture. Datasets store a rule's tag and fields, so those are part of the format."""

    builds: ClassVar[bool] = True  # whether its shapes have views
    is_plain: ClassVar[bool] = True  # whether it gives one view that a placement alone describes

    def shape(self, sizes: Sizes) -> Shape:
        raise NotImplementedError

    def sized(self, size: int, cell: int) -> "Rule | None":
        """Return this rule under `--size`, or None if the model takes no other size."""
        return None

    def smaller(self, cell: int) -> Iterable["Rule"]:
        """Return the settings of the model's own processor that spend fewer tokens, the finest first."""
        return ()

    def coarsened(self, sizes: Sizes, max_tokens: int) -> Shape:
        """Return the finest shape of at most `max_tokens`, or else the coarsest that the model takes."""
        shape = self.shape(sizes)
        for rule in self.smaller(sizes.cell):
            if (shape := rule.shape(sizes)).tokens <= max_tokens:
                break
        return shape

    def fewest_native_tokens(self, cell: int, steps: int) -> int | None:
        """Return the tokens of the coarsest step that `fit` takes before it gives up frames; None keeps the size."""
        return None

    def processor_arguments(self, cell: int) -> dict[str, Any]:
        """Return the settings that `--size` can change, under the names that transformers' processor has for them."""
        return {}


class Fixed(Rule, frozen=True, tag="fixed"):
    """One size for every picture."""

    width: Whole
    height: Whole
    fit: Literal["stretch", "crop", "pad"] = "stretch"
    # For `crop`: the short side, or the width and height, before cropping. Not a union of a number and a pair, on
    # which msgspec 0.23 crashes the interpreter.
    scaled: Annotated[tuple[Whole, ...], Meta(max_length=2)] = ()
    resizable: bool = True  # whether the model can take another size

    def shape(self, sizes: Sizes) -> Shape:
        rows, columns = self.height // sizes.patch, self.width // sizes.patch
        view = View(rows, columns, self.place(sizes.width, sizes.height))
        return Shape((rows // sizes.merge) * (columns // sizes.merge), (view,))

    def sized(self, size: int, cell: int) -> Rule | None:
        return self._resized(size, size)

    def coarsened(self, sizes: Sizes, max_tokens: int) -> Shape:
        if not self.resizable:
            return self.shape(sizes)
        columns, rows = _budget_cells(max_tokens, self.width, self.height, sizes.cell)
        return self._resized(columns * sizes.cell, rows * sizes.cell).shape(sizes)

    def place(self, width: int, height: int) -> Placement:
        if self.fit == "stretch":
            return Placement(self.width, self.height)
        if self.fit == "pad":
            scale = min(self.width / width, self.height / height)
            width, height = max(1, round(width * scale)), max(1, round(height * scale))
        elif len(self.scaled) == 2:
            width, height = self.scaled
        else:
            short = self.scaled[0] if self.scaled else max(self.width, self.height)
            long = int(short * max(width, height) / min(width, height))
            width, height = (short, long) if width <= height else (long, short)
        return Placement(width, height, int((width - self.width) / 2), int((height - self.height) / 2))

    def _resized(self, width: int, height: int) -> "Fixed":
        growth = (width / self.width, height / self.height)
        scaled = tuple(round(side * factor) for side, factor in zip(self.scaled, growth, strict=False))
        return replace(self, width=width, height=height, scaled=scaled)


class PatchBudget(Rule, frozen=True, tag="patch-budget"):
    """The largest scale that stays within a number of patches (NaFlex)."""

    max_patches: Whole

    def shape(self, sizes: Sizes) -> Shape:
        return self.coarsened(sizes, self.max_patches)

    def sized(self, size: int, cell: int) -> Rule:
        return PatchBudget(max_patches=max(1, (size // cell) ** 2))

    def coarsened(self, sizes: Sizes, max_tokens: int) -> Shape:
        return grid_shape(*_budget_cells(max_tokens, sizes.width, sizes.height, sizes.cell), sizes)

    def fewest_native_tokens(self, cell: int, steps: int) -> int:
        return max(1, self.max_patches // 4)


def grid_shape(columns: int, rows: int, sizes: Sizes) -> Shape:
    """Stretch the whole picture over a grid of tokens."""
    view = View(rows * sizes.merge, columns * sizes.merge, Placement(columns * sizes.cell, rows * sizes.cell))
    return Shape(columns * rows, (view,), (rows, columns))


def tile_views(whole: View, columns: int, rows: int, tile: int) -> tuple[View, ...]:
    """Repeat the top left tile across and down its scaled picture, in reading order."""
    place = whole.placement
    corners = ((place.left + column * tile, place.top + row * tile) for row in range(rows) for column in range(columns))
    return tuple(replace(whole, placement=replace(place, left=left, top=top)) for left, top in corners)


def refuse_thin(width: int, height: int, limit: int) -> None:
    if max(width, height) / min(width, height) > limit:
        raise SampleError("model", f"{width}x{height} is too thin for this model, whose limit is {limit}:1")


def _budget_cells(max_cells: int, width: int, height: int, cell: int) -> tuple[int, int]:
    def cells(scale: float) -> tuple[int, int]:
        return max(1, math.ceil(width * scale / cell)), max(1, math.ceil(height * scale / cell))

    low, high = 1e-6, 100.0
    while high - low >= 1e-5:
        middle = (low + high) / 2
        low, high = (middle, high) if math.prod(cells(middle)) <= max_cells else (low, middle)
    return cells(low)
