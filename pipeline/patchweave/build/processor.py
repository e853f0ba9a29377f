"""`Processor`: what `build` would store of a record, made in the caller's process and with no files."""

import dataclasses
import functools
import pickle
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from patchweave.build.job import BuildJob, build_job
from patchweave.build.paths import with_absolute_paths
from patchweave.build.planning import Tokeniser
from patchweave.build.sample import CollectedItems, Tools, build_sample
from patchweave.config.parsing import gather_one
from patchweave.config.settings import Location
from patchweave.errors import SampleError, UsageError
from patchweave.loading.batches import Batch, Pack, Segment, lay_out
from patchweave.loading.items import SampleArrays, StoredItem
from patchweave.loading.presets import model_inputs, refuse_mismatch
from patchweave.plan.budget import BudgetRow
from patchweave.samples import Sample
from patchweave.shards.schema import LIST_COLUMNS
from patchweave.sources.streams import read_record
from patchweave.stores.items import Payload

_ARRAYS = tuple(name for name in LIST_COLUMNS if name not in ("item_rows", "item_hashes"))
_FOR_EACH_POSITION = ("input_ids", "attention_mask", "mm_token_type_ids", "token_type_ids")


@dataclasses.dataclass(frozen=True, slots=True, eq=False)
class ProcessedSample(SampleArrays, Mapping[str, Any]):
    """A sample as a dataset gives it. It is also a mapping of plain arrays, which is what Ray Data's `map` takes."""

    budget: BudgetRow = dataclasses.field(repr=False)

    def __getitem__(self, name: str) -> Any:
        if name == "media":
            return [item.tokens for item in self.media]
        return getattr(self, name) if name == "id" or name in _ARRAYS else self.meta[name]

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys(("id", *_ARRAYS, "media", *self.meta)))

    def __len__(self) -> int:
        return sum(1 for _ in self)


class Processor:
    """Takes the settings of `build`. With `generation_prompt`, a conversation ends on the opening of an answer.

    A pickled processor carries its tokenizer and patch embedding along. Paths in records lie under the current folder
    or `media`.
    """

    def __init__(self, *, config: Location | None = None, generation_prompt: bool = False, **settings: Any) -> None:
        self._pickled_job = pickle.dumps(build_job("", with_absolute_paths(gather_one(config, settings))))
        self._generation_prompt = generation_prompt

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("_pickled_job", "_generation_prompt")}

    def __call__(self, record: Any) -> ProcessedSample:
        """Return a record's sample. Raises SampleError, which is a ValueError, if `build` would not keep it."""
        first, *others = self.samples(record)
        if others:
            raise UsageError(f"this record gives {1 + len(others)} samples; processor.samples(record) returns them all")
        return first

    def samples(self, record: Any) -> list[ProcessedSample]:
        """Return all of a record's samples: several for a list of captions, or under `overflow="split"`."""
        tools, lock = self._tools
        with lock:
            return [part for sample in read_record(record, tools.job.settings) for part in _process(sample, tools)]

    def collate(self, samples: Sequence[ProcessedSample]) -> Batch:
        """Return the tensors for the model's `forward`, or with `generation_prompt` for its `generate`."""
        from patchweave.loading.pytorch import to_torch  # processing itself does without torch

        description = self._tools[0].job.description
        refuse_mismatch(None, description, packs=False)
        packs = [Pack([_segment(sample)]) for sample in samples]
        inputs = model_inputs(lay_out(packs, description, max(pack.length for pack in packs)), description)
        return to_torch(_for_generation(inputs, [pack.length for pack in packs]) if self._generation_prompt else inputs)

    @functools.cached_property
    def _tools(self) -> tuple[Tools, threading.Lock]:
        job: BuildJob = pickle.loads(self._pickled_job)
        tools = Tools(job)
        tools.tokenise = Tokeniser(job.vocabulary, self._generation_prompt)
        return tools, threading.Lock()


def _process(sample: Sample, tools: Tools) -> Iterator[ProcessedSample]:
    job, items = tools.job, CollectedItems()
    built = build_sample(sample, tools, items)
    if not built.parts:
        kind: Any = built.budget.reason_kind
        raise SampleError(kind, built.budget.reason)
    reader = job.description.open_store()  # without the weights, which would travel with every pickled sample
    media = [
        StoredItem(
            record, Payload(payload.data.copy(), payload.piece_ends) if job.store.has_encoder else payload, reader
        )
        for (record, _), payload in zip(items, job.store.encode(items, tools.scratch), strict=True)
    ]
    meta = {name: sample.meta.get(name) for name in job.settings.dataset.keep}
    for name, columns in built.parts.items():
        arrays = {column: np.frombuffer(columns[column], LIST_COLUMNS[column]) for column in _ARRAYS}
        arrays["loss_mask"] = arrays["loss_mask"].view(bool)
        own = tuple(media[number] for number in columns["item_rows"])
        yield ProcessedSample(name, **arrays, media=own, meta=meta, budget=built.budget)


def _segment(sample: ProcessedSample) -> Segment:
    arrays = (sample.input_ids, sample.token_types, sample.loss_mask.view(np.uint8), sample.attachment)
    return Segment(sample.id, *arrays, sample.item_starts.tolist(), sample.item_stops.tolist(), list(sample.media))


def _for_generation(inputs: Batch, lengths: Sequence[int]) -> Batch:
    """Move the padding to the left, and leave positions and the cache to `generate`."""
    skipped = ("labels", "position_ids", "use_cache", "cu_seq_lens", "max_length")
    inputs = {name: value for name, value in inputs.items() if not name.startswith(skipped)}
    inputs["attention_mask"] = (np.arange(inputs["input_ids"].shape[1]) < np.array(lengths)[:, None]).astype(np.int64)
    for name in inputs.keys() & _FOR_EACH_POSITION:
        inputs[name] = np.stack([np.roll(row, -length) for row, length in zip(inputs[name], lengths, strict=True)])
    return inputs
