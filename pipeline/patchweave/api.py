"""The Python interface. The commands' flags are its keyword arguments."""

import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from patchweave.errors import UsageError
from patchweave.options import Location, Options, parse_options, read_config

if TYPE_CHECKING:
    from patchweave.loading.dataset import Dataset
    from patchweave.plan.profile import Profile
    from patchweave.run.builder import BuildSummary
    from patchweave.run.verify import Verification

Sources = Location | Sequence[Location]


def build(
    sources: Sources,
    output: Location,
    *,
    config: Location | None = None,
    watch: Callable[["BuildSummary"], object] | bool = False,
    **settings: Any,
) -> "BuildSummary":
    """Builds a dataset, or resumes or extends it. Raises PatchweaveError if nothing was kept.

    With `watch` it goes on until interrupted. If that is a function, it gets the summary of each change.
    """
    from patchweave.report.progress import progress_bar
    from patchweave.run.entry import run_build, run_watch

    options, models = gather_options(config, settings)
    if len(models) > 1:
        raise UsageError("a dataset has one model; only count takes several")
    with progress_bar() as on_progress:
        arguments = (_listed(sources), os.fspath(output), options, on_progress)
        if watch:
            run_watch(*arguments, watch if callable(watch) else lambda _: None)
        return run_build(*arguments)


def count(sources: Sources, *, config: Location | None = None, **settings: Any) -> Any:
    """The budget as a pyarrow.Table, from headers. `model` may be a list, which gives a row for each model."""
    from patchweave.report.progress import progress_bar
    from patchweave.run.entry import run_count

    options, models = gather_options(config, settings)
    with progress_bar() as on_progress, run_count(_listed(sources), models, options, on_progress) as counting:
        import pyarrow

        from patchweave.shards.schema import budget_table

        return pyarrow.concat_tables(budget_table(counted.rows) for counted in counting.results)


def open(location: Location, **cache_settings: Any) -> "Dataset":
    """`cache_dir` and `cache_bytes` apply to s3:// addresses."""
    from patchweave.loading.dataset import Dataset

    return Dataset(location, **cache_settings)


def profile(model: Location = "vit-b16", **settings: Any) -> "Profile":
    """A built-in profile, a YAML definition or a checkpoint's, with any settings such as `fps` or `patch`."""
    from patchweave.run.profiles import resolve_profile

    return resolve_profile(parse_options({"model": model, **settings}))


def verify(location: Location) -> "Verification":
    """The dataset is sound if `problems` is empty."""
    from patchweave.run.verify import verify_dataset
    from patchweave.storage.files import absolute

    return verify_dataset(absolute(location))


def write_report(
    source: Location, output: Location, *, ids: Sequence[str] = (), samples: int = 12, seed: int = 0
) -> None:
    """One HTML page about a dataset, or about a budget file from `count`."""
    from patchweave.report.page import write_page

    write_page(source, output, ids, samples, seed)


def gather_options(config: Location | None, settings: dict[str, Any]) -> tuple[Options, list[str]]:
    """Settings over those of the YAML file, and the models, of which there may be several."""
    given = {name: value for name, value in settings.items() if value is not None and value != ()}
    values = read_config(config) if config else {}
    if given.keys() & {"fps", "frames"}:  # either replaces the file's way of sampling
        values = {name: value for name, value in values.items() if name not in ("fps", "frames")}
    values |= given
    named = values.get("model")
    each = [
        parse_options(values | {"model": model})
        for model in (named if isinstance(named, list | tuple) and named else [named])
    ]
    return each[0], [options.model for options in each]


def _listed(sources: Sources) -> list[str]:
    return [os.fspath(source) for source in ([sources] if isinstance(sources, str | os.PathLike) else sources)]
