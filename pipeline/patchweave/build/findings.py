"""What a listing finds out about the sources as a whole."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from patchweave.errors import PatchweaveError, UsageError
from patchweave.samples import printable


@dataclass(slots=True)
class Findings:
    """What the summary and the job need to know of all inputs."""

    inputs: int = 0
    has_text: bool = False
    kept_fields: set[str] = field(default_factory=set)
    unused: Counter[str] = field(default_factory=Counter)
    others: Counter[str] = field(default_factory=Counter)

    @property
    def unused_fields(self) -> dict[str, int]:
        return {printable(name): count for name, count in self.unused.most_common()}

    @property
    def other_files(self) -> dict[str, int]:
        """The files that are not media, by extension."""
        return {printable(suffix): count for suffix, count in (+self.others).most_common()}

    def add(self, more: "Findings") -> None:
        self.inputs, self.has_text = self.inputs + more.inputs, self.has_text or more.has_text
        self.kept_fields |= more.kept_fields
        self.unused.update(more.unused)

    def refuse_absent_fields(self, keep: Sequence[str]) -> None:
        if absent := [name for name in keep if name not in self.kept_fields]:
            unused = f"; the unused fields are {', '.join(list(self.unused_fields)[:20])}" if self.unused else ""
            raise UsageError(f"--keep names {', '.join(map(repr, absent))}, which no record has{unused}")

    def refuse_empty(self) -> None:
        if not self.inputs:
            found = ", ".join(f"{count} {suffix}" for suffix, count in self.other_files.items())
            raise PatchweaveError(f"the sources hold no samples{f', only other files ({found})' if found else ''}")
