"""A planned item as a store is given it, so that stores need not know the decoders."""

from collections.abc import Iterator

from patchweave.config.settings import SourceSettings
from patchweave.media.canvas import Pixels, canvas_for
from patchweave.media.items import Probe, decode, useful_threads
from patchweave.plan.profile import ItemPlan, Patching
from patchweave.sources.blobs import open_blob
from patchweave.stores.items import ItemRecord, ItemSource


def planned_item(probe: Probe, plan: ItemPlan, patching: Patching, limits: SourceSettings, threads: int) -> ItemSource:
    """Pair an item with its plan. A store that is given one raises SampleError if it cannot be decoded."""
    blob, canvases = probe.media.blobs[0], [canvas_for(patching, view) for view in plan.views]

    def decode_frames(frames: slice) -> Iterator[list[Pixels]]:
        return decode(probe, plan.frame_indices[frames], canvases, limits)

    def read_source() -> bytes:
        with open_blob(blob) as file:
            return file.read(blob.size)

    sizes = (plan.width, plan.height, plan.steps, plan.views)
    record = ItemRecord(plan.kind, probe.media.name, *sizes, plan.frame_seconds, plan.step_seconds)
    return ItemSource(record, blob.size, read_source, decode_frames, useful_threads(probe, plan, threads))
