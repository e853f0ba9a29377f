"""Hosted models, which are only counted: each vendor's published rule, and a profile for it."""

import bisect
import math
from typing import ClassVar

from msgspec.structs import replace

from patchweave.errors import SampleError
from patchweave.plan.geometry import Rule, Shape, Sizes, Whole
from patchweave.plan.markers import Markers
from patchweave.plan.profile import Profile


class Flat(Rule, frozen=True, tag="flat"):
    builds: ClassVar[bool] = False

    tokens: Whole

    def shape(self, sizes: Sizes) -> Shape:
        return Shape(self.tokens)


class PricedTiles(Rule, frozen=True, tag="priced-tiles"):
    """OpenAI's tile rule at high detail."""

    builds: ClassVar[bool] = False

    base_tokens: Whole
    tile_tokens: Whole

    def shape(self, sizes: Sizes) -> Shape:
        width, height = _shrink(sizes.width, sizes.height, 2048, max(sizes.width, sizes.height))
        width, height = _shrink(width, height, 768, min(width, height))
        return Shape(self.base_tokens + self.tile_tokens * _cells(width, height, 512))


class PricedPatches(Rule, frozen=True, tag="priced-patches"):
    """OpenAI's patch rule."""

    builds: ClassVar[bool] = False

    max_side: Whole
    max_patches: Whole | None
    multiplier: float

    def shape(self, sizes: Sizes) -> Shape:
        width, height = _shrink(sizes.width, sizes.height, self.max_side, max(sizes.width, sizes.height))
        if self.max_patches and _cells(width, height, 32) > self.max_patches:
            scale = math.sqrt(32 * 32 * self.max_patches / (width * height))
            across, down = width * scale / 32, height * scale / 32
            scale *= min(max(1, math.floor(across)) / across, max(1, math.floor(down)) / down)
            width, height = max(1, int(width * scale)), max(1, int(height * scale))
        if (patches := _cells(width, height, 32)) > 30_000:
            raise SampleError("model", f"it would take {patches:,} patches, and this model's limit is 30,000")
        return Shape(math.ceil(round(patches * self.multiplier, 6)))


class LargestFit(Rule, frozen=True, tag="largest-fit"):
    """The largest size within a side limit and a token limit (Anthropic)."""

    builds: ClassVar[bool] = False

    max_side: Whole
    max_tokens: Whole

    def shape(self, sizes: Sizes) -> Shape:
        long, short, cell = max(sizes.width, sizes.height), min(sizes.width, sizes.height), sizes.cell

        def tokens(side: int) -> int:
            return _cells(side, max(1, round(side / (long / short))), cell)

        def is_too_big(side: int) -> bool:
            return math.ceil(side / cell) * cell > self.max_side or tokens(side) > self.max_tokens

        if long > 8000:
            raise SampleError("model", f"a side of {long} px is past this model's limit of 8,000")
        return Shape(tokens(max(1, bisect.bisect_left(range(1, long + 1), True, key=is_too_big))))


class ShortSideTiles(Rule, frozen=True, tag="short-side-tiles"):
    """Tiles of two thirds of the short side (Gemini 2.5)."""

    builds: ClassVar[bool] = False

    tile_tokens: Whole

    def shape(self, sizes: Sizes) -> Shape:
        width, height = sizes.width, sizes.height
        tiles = 1 if max(width, height) <= 384 else _cells(width, height, max(1, int(min(width, height) / 1.5)))
        return Shape(self.tile_tokens * tiles)


def _cells(width: int, height: int, cell: int) -> int:
    return math.ceil(width / cell) * math.ceil(height / cell)


def _shrink(width: int, height: int, limit: int, side: int) -> tuple[int, int]:
    if side <= limit:
        return width, height
    return max(1, width * limit // side), max(1, height * limit // side)


def _hosted(name: str, geometry: Rule, context: int) -> Profile:
    return Profile(name=name, geometry=geometry, context=context, markers=Markers(eos=False), estimate=True)


def _gemini(name: str, geometry: Rule, frame_tokens: int, audio_rate: int) -> Profile:
    hosted = _hosted(name, geometry, 2**20)
    return replace(hosted, video_geometry=Flat(tokens=frame_tokens), audio_tokens_per_second=audio_rate)


HOSTED = (
    _hosted("openai", PricedTiles(base_tokens=85, tile_tokens=170), 128_000),
    _hosted("openai-gpt-5", PricedTiles(base_tokens=70, tile_tokens=140), 400_000),
    _hosted("openai-gpt-5.4", PricedPatches(max_side=2048, max_patches=2500, multiplier=1.2), 400_000),
    _hosted("openai-gpt-6", PricedPatches(max_side=65_535, max_patches=2500, multiplier=1.2), 400_000),
    replace(_hosted("anthropic", LargestFit(max_side=1568, max_tokens=1568), 200_000), patch=28),
    replace(_hosted("anthropic-high-res", LargestFit(max_side=2576, max_tokens=4784), 200_000), patch=28),
    _gemini("gemini", Flat(tokens=1120), 70, 25),
    _gemini("gemini-2.5", ShortSideTiles(tile_tokens=258), 258, 32),
)
