"""Numbers and users' text, made fit to show."""

import re

# What a terminal or browser would act on: control codes, and the marks that reverse the text after them.
_ACTIVE = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def inert(text: str, keep_lines: bool = False) -> str:
    text = _ACTIVE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)
    return text if keep_lines else text.replace("\n", "\\n").replace("\t", " ")


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def in_bytes(size: float) -> str:
    power = min(5, (len(str(int(size))) - 1) // 3)
    value = size / 1000**power
    return f"{value:.{int(power > 0 and value < 100)}f} {('bytes', 'kB', 'MB', 'GB', 'TB', 'PB')[power]}"


def in_time(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.3g} s"
    return f"{seconds / 60:.3g} min" if seconds < 7200 else f"{seconds / 3600:,.1f} h"


def percent(share: float) -> str:
    """Never rounds some to none, or most to all."""
    if 0 < share < 0.001:
        return "<0.1%"
    return (
        ">99.9%" if 0.999 < share < 1 else f"{100 * share:,.{int(share < 0.1 or 0.99 < share < 1) if share else 0}f}%"
    )
