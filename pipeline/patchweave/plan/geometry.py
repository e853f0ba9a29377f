"""Rules that turn a picture's size into a patch grid and a token count.

The arithmetic follows each model's processor operation by operation, in doubles: exact arithmetic gives other
answers for some sizes.
"""

import bisect
import math
from typing import Annotated, Literal, assert_never

from msgspec import Meta, Struct

from patchweave.errors import SampleError

Whole = Annotated[int, Meta(gt=0, lt=2**40)]


class _Rule(Struct, frozen=True, kw_only=True, tag_field="rule", forbid_unknown_fields=True):
    pass


class Fixed(_Rule, frozen=True, tag="fixed"):
    """One size for every picture."""

    width: Whole
    height: Whole
    fit: Literal["stretch", "crop", "pad"] = "stretch"
    # For `crop`: the short side, or the width and height, before cropping. Not a union of a number and a pair, on
    # which msgspec 0.23 crashes the interpreter.
    scaled: Annotated[tuple[Whole, ...], Meta(max_length=2)] = ()
    resizable: bool = True  # whether the model can take another size


class Area(_Rule, frozen=True, tag="area"):
    """Whole cells, within an area (Qwen)."""

    min_pixels: Whole
    max_pixels: Whole
    # For video: `shared` caps each frame at its share of `total_pixels`; `clip` limits all frames together.
    scope: Literal["picture", "shared", "clip"] = "picture"
    total_pixels: Whole | None = None


class PatchBudget(_Rule, frozen=True, tag="patch-budget"):
    """The largest scale that stays within a number of patches (NaFlex)."""

    max_patches: Whole


class LongSide(_Rule, frozen=True, tag="long-side"):
    """Shrunk to a long side, with a marker after each row (Pixtral)."""

    max_side: Whole


class AnyRes(_Rule, frozen=True, tag="anyres"):
    """An overview and the best of several tiled canvases, less its letterboxing (LLaVA-NeXT)."""

    tile: Whole
    canvases: Annotated[tuple[tuple[Whole, Whole], ...], Meta(min_length=1)]  # height, width
    max_tiles: Whole | None = None


class RatioTiles(_Rule, frozen=True, tag="ratio-tiles"):
    """The grid of tiles closest in shape, and a thumbnail (InternVL)."""

    tile: Whole
    max_tiles: Annotated[int, Meta(gt=0, le=256)]


class ScaledTiles(_Rule, frozen=True, tag="scaled-tiles"):
    """Scaled to a long side and tiled, with a marker for each tile (SmolVLM)."""

    tile: Whole
    long_side: Whole


class Flat(_Rule, frozen=True, tag="flat"):
    tokens: Whole


class PricedTiles(_Rule, frozen=True, tag="priced-tiles"):
    """OpenAI's tile rule at high detail."""

    base_tokens: Whole
    tile_tokens: Whole


class PricedPatches(_Rule, frozen=True, tag="priced-patches"):
    """OpenAI's patch rule."""

    max_side: Whole
    max_patches: Whole | None
    multiplier: float


class LargestFit(_Rule, frozen=True, tag="largest-fit"):
    """The largest size within a side limit and a token limit (Anthropic)."""

    max_side: Whole
    max_tokens: Whole


class ShortSideTiles(_Rule, frozen=True, tag="short-side-tiles"):
    """Tiles of two thirds of the short side (Gemini 2.5)."""

    tile_tokens: Whole


GridRule = Fixed | Area | PatchBudget
Rule = (
    GridRule | LongSide | AnyRes | RatioTiles | ScaledTiles | Flat | PricedTiles | PricedPatches | LargestFit
    | ShortSideTiles
)  # fmt: skip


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
    pad: Literal["mean", "black", "square"] = "mean"


class Shape(Struct, frozen=True):
    """One picture, or one time step of a video. Only the rules that we can build give views."""

    tokens: int
    marker_tokens: int = 0
    views: tuple[View, ...] = ()


def shape_of(rule: Rule, width: int, height: int, patch: int, merge: int, frames: int = 1) -> Shape:
    """`frames` counts a repeated last frame; only rules that share pixels across a clip use it."""
    cell = patch * merge
    match rule:
        case Fixed():
            rows, columns = rule.height // patch, rule.width // patch
            return Shape((rows // merge) * (columns // merge), 0, (View(rows, columns, _place(rule, width, height)),))
        case Area():
            return _grid(*_area_cells(rule, width, height, cell, frames), patch, merge)
        case PatchBudget():
            return _grid(*_budget_cells(rule.max_patches, width, height, cell), patch, merge)
        case LongSide():
            ratio = max(max(width, height) / rule.max_side, 1)
            columns, rows = (math.ceil(math.floor(side / ratio) / cell) for side in (width, height))
            if not columns * rows:
                raise SampleError("model", f"{width}x{height} is too thin for this model: a side shrinks to nothing")
            return Shape(columns * rows, rows)
        case AnyRes():
            return Shape(_anyres_tokens(rule, width, height, rule.tile // patch))
        case RatioTiles():
            tiles = _closest_tile_count(rule, width, height)
            return Shape((rule.tile // cell) ** 2 * (tiles + (tiles > 1)))
        case ScaledTiles():
            columns, rows = _scaled_tiles(rule, width, height)
            if columns * rows == 1:
                return Shape((rule.tile // cell) ** 2, 3)
            return Shape((rule.tile // cell) ** 2 * (columns * rows + 1), 2 * rows * columns + rows + 3)
        case Flat():
            return Shape(rule.tokens)
        case PricedTiles():
            width, height = _shrink(width, height, 2048, max(width, height))
            width, height = _shrink(width, height, 768, min(width, height))
            return Shape(rule.base_tokens + rule.tile_tokens * _cells(width, height, 512))
        case PricedPatches():
            return Shape(math.ceil(round(_priced_patches(rule, width, height) * rule.multiplier, 6)))
        case LargestFit():
            return Shape(_largest_fit_tokens(rule, max(width, height), min(width, height), cell))
        case ShortSideTiles():
            tiles = 1 if max(width, height) <= 384 else _cells(width, height, max(1, int(min(width, height) / 1.5)))
            return Shape(rule.tile_tokens * tiles)
        case _:
            assert_never(rule)


def coarsened(rule: Rule, shape: Shape, width: int, height: int, patch: int, merge: int, max_tokens: int) -> Shape:
    """The finest grid of at most `max_tokens`, or `shape` itself where the model takes no other."""
    cell = patch * merge
    if shape.tokens <= max_tokens:
        return shape
    if isinstance(rule, Area | PatchBudget):
        return _grid(*_budget_cells(max_tokens, width, height, cell), patch, merge)
    if isinstance(rule, Fixed) and rule.resizable:
        columns, rows = _budget_cells(max_tokens, rule.width, rule.height, cell)
        return shape_of(resized(rule, columns * cell, rows * cell), width, height, patch, merge)
    return shape


def fewest_native_tokens(rule: Rule, cell: int, steps: int) -> int | None:
    """The coarsest step that the model's own processor makes; None where it has only one size."""
    if isinstance(rule, Area):
        return math.ceil(rule.min_pixels / cell**2 / (steps if rule.scope == "clip" else 1))
    return max(1, rule.max_patches // 4) if isinstance(rule, PatchBudget) else None


def resized(rule: Fixed, width: int, height: int) -> Fixed:
    """The same view of the picture at another size."""
    growth = (width / rule.width, height / rule.height)
    scaled = tuple(round(side * factor) for side, factor in zip(rule.scaled, growth, strict=False))
    return Fixed(width=width, height=height, fit=rule.fit, scaled=scaled, resizable=rule.resizable)


def _grid(columns: int, rows: int, patch: int, merge: int) -> Shape:
    cell = patch * merge
    return Shape(columns * rows, 0, (View(rows * merge, columns * merge, Placement(columns * cell, rows * cell)),))


def _place(rule: Fixed, width: int, height: int) -> Placement:
    if rule.fit == "stretch":
        return Placement(rule.width, rule.height)
    if rule.fit == "pad":
        scale = min(rule.width / width, rule.height / height)
        width, height = max(1, round(width * scale)), max(1, round(height * scale))
    elif len(rule.scaled) == 2:
        width, height = rule.scaled
    else:
        short = rule.scaled[0] if rule.scaled else max(rule.width, rule.height)
        long = int(short * max(width, height) / min(width, height))
        width, height = (short, long) if width <= height else (long, short)
    return Placement(width, height, int((width - rule.width) / 2), int((height - rule.height) / 2))


def _area_cells(rule: Area, width: int, height: int, cell: int, frames: int) -> tuple[int, int]:
    least, most, depth = rule.min_pixels, float(rule.max_pixels), 1
    if rule.scope == "shared" and rule.total_pixels:
        most = max(min(most, rule.total_pixels / frames * 2), int(least * 1.05))
    if rule.scope == "clip":
        depth = frames
        if min(width, height) < cell:
            scale = cell / min(width, height)
            width, height = int(width * scale), int(height * scale)
    _refuse_thin(width, height)
    fewest = 1 if rule.scope == "shared" else 0
    columns, rows = max(fewest, round(width / cell)), max(fewest, round(height / cell))
    area = depth * columns * rows * cell * cell
    if area > most:
        shrink = math.sqrt(depth * width * height / most)
        columns, rows = max(1, math.floor(width / shrink / cell)), max(1, math.floor(height / shrink / cell))
    elif area < least:
        grow = math.sqrt(least / (depth * width * height))
        columns, rows = math.ceil(width * grow / cell), math.ceil(height * grow / cell)
    if rule.scope == "shared":
        _refuse_thin(columns * cell, rows * cell)  # the processor checks the resized frames again
    return columns, rows


def _refuse_thin(width: int, height: int) -> None:
    if max(width, height) / min(width, height) > 200:
        raise SampleError("model", f"{width}x{height} is too thin for this model, whose limit is 200:1")


def _budget_cells(max_cells: int, width: int, height: int, cell: int) -> tuple[int, int]:
    def cells(scale: float) -> tuple[int, int]:
        return max(1, math.ceil(width * scale / cell)), max(1, math.ceil(height * scale / cell))

    low, high = 1e-6, 100.0
    while high - low >= 1e-5:
        middle = (low + high) / 2
        low, high = (middle, high) if math.prod(cells(middle)) <= max_cells else (low, middle)
    return cells(low)


def _anyres_tokens(rule: AnyRes, width: int, height: int, side: int) -> int:
    def merit(canvas: tuple[int, int]) -> tuple[int, int]:
        scale = min(canvas[1] / width, canvas[0] / height)
        return min(int(width * scale) * int(height * scale), width * height), -canvas[0] * canvas[1]

    rows, columns = (side * (length // rule.tile) for length in max(rule.canvases, key=merit))
    if width * rows > height * columns:
        rows -= (rows - height * columns // width) // 2 * 2
    else:
        columns -= (columns - width * rows // height) // 2 * 2
    if rule.max_tiles and (excess := math.sqrt(rows * columns / (rule.max_tiles * side**2))) > 1.1:
        rows, columns = int(rows // excess), int(columns // excess)
    return side**2 + rows * (columns + 1)


def _closest_tile_count(rule: RatioTiles, width: int, height: int) -> int:
    best, best_gap = 1, math.inf
    for tiles in range(1, rule.max_tiles + 1):
        for columns in (c for c in range(1, tiles + 1) if tiles % c == 0):
            gap = abs(width / height - columns / (tiles // columns))
            if gap < best_gap or (gap == best_gap and width * height > 0.5 * rule.tile**2 * tiles):
                best, best_gap = tiles, gap
    return best


def _scaled_tiles(rule: ScaledTiles, width: int, height: int) -> tuple[int, int]:
    ratio = width / height
    short = int(rule.long_side / ratio if width >= height else rule.long_side * ratio)
    along, across = math.ceil(rule.long_side / rule.tile), math.ceil(max(1, short + short % 2) / rule.tile)
    return (along, across) if width >= height else (across, along)


def _cells(width: int, height: int, cell: int) -> int:
    return math.ceil(width / cell) * math.ceil(height / cell)


def _shrink(width: int, height: int, limit: int, side: int) -> tuple[int, int]:
    if side <= limit:
        return width, height
    return max(1, width * limit // side), max(1, height * limit // side)


def _priced_patches(rule: PricedPatches, width: int, height: int) -> int:
    width, height = _shrink(width, height, rule.max_side, max(width, height))
    if rule.max_patches and _cells(width, height, 32) > rule.max_patches:
        scale = math.sqrt(32 * 32 * rule.max_patches / (width * height))
        across, down = width * scale / 32, height * scale / 32
        scale *= min(max(1, math.floor(across)) / across, max(1, math.floor(down)) / down)
        width, height = max(1, int(width * scale)), max(1, int(height * scale))
    if (patches := _cells(width, height, 32)) > 30_000:
        raise SampleError("model", f"it would take {patches:,} patches, and this model's limit is 30,000")
    return patches


def _largest_fit_tokens(rule: LargestFit, long: int, short: int, cell: int) -> int:
    def tokens(side: int) -> int:
        return _cells(side, max(1, round(side / (long / short))), cell)

    def too_big(side: int) -> bool:
        return math.ceil(side / cell) * cell > rule.max_side or tokens(side) > rule.max_tokens

    if long > 8000:
        raise SampleError("model", f"a side of {long} px is past this model's limit of 8,000")
    return tokens(max(1, bisect.bisect_left(range(1, long + 1), True, key=too_big)))
