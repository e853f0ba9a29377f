"""Turns saved results into the figures of docs/benchmarks.md."""

import math
import re

from checks import SECTIONS
from races import BASELINE, OURS, PEERS, RACES, SWEEP


def figures(results, with_baseline=False):
    races, sweep = ([(race, results[name]) for name, race in t.items() if name in results] for t in (RACES, SWEEP))
    sections = {
        "Against the fastest peer": (
            (
                "Work",
                "patchweave",
                "Fastest peer takes",
                "Target",
                "Decoding alone (ours is)",
                "Library calls alone (ours is)",
            ),
            [_summary(race, runs) for race, runs in races],
        ),
        "Every run": (
            ("Work", "Tool", "Rounds", "Best, s", "Worst, s", "Against ours", "Largest process, MB", "Written, MB"),
            [row for race, runs in races for row in _details(race, runs, with_baseline)],
        ),
        "Other inputs": (
            ("Work", "Peer", "patchweave", "The peer", "The peer takes", "Largest process of ours, MB"),
            [_swept(race, runs) for race, runs in sweep],
        ),
    }
    for title, checks in SECTIONS.items():
        rows = (row for check in checks for row in results.get(check.__name__, ()))
        cells = [(what, result, _verdict(target, is_met)) for what, result, target, is_met in rows]
        sections[title] = (("Measure", "Result", "Target"), cells)
    return "\n\n".join(f"## {title}\n\n{_table(header, rows)}" for title, (header, rows) in sections.items() if rows)


def rewrite(page, text):
    before, opening, _, closing, after = re.split(r"(<!-- /?figures -->)", page.read_text())
    page.write_text(f"{before}{opening}\n{text}\n{closing}{after}")


def _table(header, rows):
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in (header, ["---"] * len(header), *rows))


def _verdict(target, is_met):
    return target and f"{target}: {'met' if is_met else '**missed**'}"


def _best(runs):
    return min(run["seconds"] for run in runs)


def _lead(ratio):
    """Round down, so that a miss never reads as the target."""
    return f"{math.floor(100 * ratio) / 100:.2f}x"


def _summary(race, runs):
    ours = _best(runs[OURS])
    leads = {name: _best(runs[PEERS[name]]) / ours for name in (*race.peers, *race.slow_peers)}
    lead = min(leads.values())
    target, is_met = f"{race.target:g}x", leads.get(race.target_peer, lead) >= race.target
    if race.target_peer:
        target += f" the plain {PEERS[race.target_peer]}, which takes {_lead(leads[race.target_peer])}"
    if race.floor_target:
        target += f", or {race.floor_target:g}x the library calls"
        is_met |= ours <= race.floor_target * _best(runs["all"])
    targets = [_verdict(target, is_met)]
    if race.disk_target:
        share = round(runs[OURS][0]["bytes"] / runs[PEERS[race.peers[0]]][0]["bytes"], 2)
        targets.append(_verdict(f"{race.disk_target:g}x its disk, at {share:.2f}x", share <= race.disk_target))
    floors = (_best(runs[kind]) if race.has_floors else None for kind in ("decode", "all"))
    cells = (f"{floor:.1f} s ({ours / floor:.2f}x)" if floor else "" for floor in floors)
    return race.title, f"{ours:.1f} s", _lead(lead), "; ".join(targets), *cells


def _details(race, runs, with_baseline):
    for label, own in runs.items():
        if label not in ("decode", "all") and (with_baseline or label != BASELINE):
            worst, largest, written = (max(run[key] for run in own) for key in ("seconds", "largest_mb", "bytes"))
            times = (f"{_best(own):.1f}", f"{worst:.1f}", _lead(_best(own) / _best(runs[OURS])))
            yield race.title * (label == OURS), label, len(own), *times, f"{largest:.0f}", f"{written / 1e6:,.0f}"


def _swept(race, runs):
    peer, largest = PEERS[race.peers[0]], runs[OURS][0]["largest_mb"]
    ours, theirs = _best(runs[OURS]), _best(runs[peer])
    return race.title, peer, f"{ours:.1f} s", f"{theirs:.1f} s", _lead(theirs / ours), f"{largest:.0f}"
