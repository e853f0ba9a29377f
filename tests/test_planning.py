"""Properties of frame sampling and the overflow policies."""

from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from patchweave.models.catalogue import PROFILES
from patchweave.plan.facts import ImageFacts, VideoFacts, steady_video
from patchweave.plan.frames import Sampling, choose_frames, span_of
from patchweave.plan.overflow import ItemPiece, TextPiece, apply_policy, items_of, row_length
from patchweave.plan.profile import plan_image, plan_video
from patchweave.sequence.assemble import framing_of

gaps = st.lists(st.integers(1, 40), min_size=1, max_size=80)


def uneven_video(gaps, keyframe_interval=5):
    ticks = np.cumsum([0, *gaps])
    return VideoFacts(64, 48, ticks[:-1], int(ticks[-1]), Fraction(1, 10), np.arange(0, len(gaps), keyframe_interval))


def chosen(facts, start=0, end=None, **sampling):
    return choose_frames(facts, Sampling(**sampling), span_of(facts, start, end)).tolist()


@given(gaps, st.sampled_from([0.1, 0.5, 1, 3, 7.5, 30, 500]))
def test_a_rate_takes_the_frame_on_screen_at_each_time_once(gaps, fps):
    facts, expected, time = uneven_video(gaps), [], Fraction(0)
    while time < facts.duration:
        expected.append(sum(Fraction(int(tick), 10) <= time for tick in facts.ticks) - 1)
        time += 1 / Fraction(str(fps))
    assert chosen(facts, fps=fps) == sorted(set(expected))


@given(gaps, st.integers(1, 100))
def test_a_count_is_met_with_distinct_frames(gaps, count):
    frames = chosen(uneven_video(gaps), frames=count)
    assert frames == sorted(set(frames)) and len(frames) == min(count, len(gaps)) and frames[-1] < len(gaps)


@given(gaps, st.integers(1, 20), st.sampled_from([0.2, 1, 30]))
def test_snapping_keeps_the_count_and_stays_near(gaps, count, reach):
    facts = uneven_video(gaps)
    exact, snapped = chosen(facts, frames=count), chosen(facts, frames=count, snap_seconds=reach)
    assert snapped == sorted(set(snapped)) and len(snapped) == len(exact)
    assert np.abs(facts.ticks[snapped] - facts.ticks[exact]).max() / 10 <= min(reach, facts.duration / len(exact) / 2)
    assert (np.array(snapped) % 5 <= np.array(exact) % 5).all()


def test_a_cap_spreads_over_the_whole_video():
    assert chosen(steady_video(64, 48, 1000, 10), fps=1, max_frames=4) == [0, 250, 500, 750]


def test_start_and_end_are_half_open():
    assert chosen(steady_video(64, 48, 100, 10), 2.05, 4.05, fps=1) == [20, 30]
    assert chosen(steady_video(64, 48, 100, 10), 2, 2.3, fps="all") == [20, 21, 22]


def test_times_rounded_to_milliseconds_lose_no_frame():
    facts = VideoFacts(64, 48, (np.arange(90) * 1000 / 30).round().astype(np.int64), 3000, Fraction(1, 1000))
    assert chosen(facts, fps=30) == list(range(90))


def laid_out(profile, parts, policy):
    facts, row, position = [], [], 0

    def replan(number, frames=None, tokens=None):
        if isinstance(facts[number], ImageFacts):
            return plan_image(profile, facts[number], False, tokens)
        return plan_video(profile, facts[number], 0, None, frames, tokens)

    for part in parts:
        if isinstance(part, int):
            row.append(TextPiece(position, position := position + part))
        else:
            facts.append(part)
            row.append(ItemPiece(len(facts) - 1, replan(len(facts) - 1)))
    framing = framing_of(profile, False)
    return row, framing, apply_policy(policy, tuple(row), framing, profile, replan)


def content(pieces):
    listed = []
    for piece in pieces:
        is_text = isinstance(piece, TextPiece)
        listed += (
            range(piece.start, piece.stop)
            if is_text
            else [(piece.number, i, piece.plan.shape) for i in piece.plan.frame_indices]
        )
    return listed


side = st.integers(30, 1500)
parts = st.lists(
    st.integers(1, 900)
    | st.builds(ImageFacts, side, side)
    | st.builds(steady_video, side, side, st.integers(2, 400), st.just(10)),
    min_size=1,
    max_size=6,
)
profiles = st.builds(
    lambda name, context, items: replace(PROFILES[name], context=context, max_items=items),
    st.sampled_from([name for name, profile in PROFILES.items() if not profile.estimate] + ["gemini"]),
    st.integers(1, 6000),
    st.none() | st.integers(1, 4),
)


@pytest.mark.parametrize("policy", ["fit", "split", "truncate", "drop"])
@settings(max_examples=250)
@given(profiles, parts)
def test_only_keep_passes_the_window_or_the_item_limit(policy, profile, parts):
    _, framing, outcome = laid_out(profile, parts, policy)
    assert bool(outcome.rows) == (outcome.status != "dropped") and bool(outcome.reason) == (outcome.status != "ok")
    for row in outcome.rows:
        assert row and row_length(row, framing) <= profile.context
        assert len(items_of(row)) <= (profile.max_items or 99)


@settings(max_examples=400)
@given(profiles, parts)
def test_split_loses_nothing(profile, parts):
    row, framing, outcome = laid_out(profile, parts, "split")
    if outcome.status == "dropped":  # only when some smallest piece cannot have a row to itself
        smallest = [item.plan.shape.tokens + 120 for item in items_of(row)]
        assert max(smallest, default=1) + framing.fixed_tokens > profile.context
    else:
        assert content(piece for part in outcome.rows for piece in part) == content(row)


@given(profiles, parts)
def test_truncate_keeps_a_prefix_of_whole_items(profile, parts):
    row, _, outcome = laid_out(profile, parts, "truncate")
    for kept in outcome.rows:
        assert content(kept) == content(row)[: len(content(kept))]
        assert items_of(kept) == items_of(row)[: len(items_of(kept))]


def test_fit_takes_the_most_frames_then_the_finest_grid():
    minute = steady_video(1280, 720, 1800, 30)
    (row,) = laid_out(PROFILES["vit-b16"], [minute, 100], "fit")[2].rows
    assert row[0].plan.grid == (41, 14, 14) and row[0].plan.frame_seconds[-1] > 58
    (row,) = laid_out(replace(PROFILES["qwen2.5-vl"], context=16_384), [minute], "fit")[2].rows
    assert row[0].plan.frames == 120 and 0.9 * 16_384 < row[0].plan.visual_tokens < 16_384
    (row,) = laid_out(replace(PROFILES["vit-b16"], context=110), [ImageFacts(640, 480)], "fit")[2].rows
    assert row[0].plan.grid == (1, 10, 10)
