"""The promises of `Workers`, under both executors."""

import itertools
import math
import os
import subprocess
import sys

import pytest

import errands
from patchweave.config.settings import JobSettings
from patchweave.errors import PatchweaveError, StorageError
from patchweave.executors.tasks import Task
from patchweave.executors.workers import Workers


@pytest.fixture(
    scope="module", params=["off", pytest.param("local", marks=[pytest.mark.slow, pytest.mark.ray_release])]
)
def workers(request):
    with Workers(JobSettings(workers=2, ray=request.param), stall_seconds=0.3) as workers:
        workers.start(1)
        assert (workers.name, workers.count) == ({"off": "processes", "local": "ray"}[request.param], 2)
        yield workers


def test_map_keeps_the_order_and_run_does_not_wait(workers):
    list(workers.map([Task(errands.nap, 0.1)] * 4))
    naps = [Task(errands.nap, seconds) for seconds in (1.5, 0, 0.01)]
    assert list(workers.map(naps)) == [1.5, 0, 0.01]
    assert [result for _, result in workers.run(naps)][-1] == 1.5


def test_a_task_runs_with_the_job_shared_before_it_and_may_come_from_another_map(workers):
    def tasks():
        workers.share("listing")
        for job, number in workers.map(Task(errands.echo, number) for number in range(12)):
            workers.share(f"building {number}")
            yield Task(errands.echo, job)
            workers.share("listing")

    assert list(workers.map(tasks())) == [(f"building {number}", "listing") for number in range(12)]


def test_tasks_are_read_only_as_there_is_room(workers):
    numbers = itertools.count()
    results = workers.map(Task(errands.nap, 0 if number else 0.5) for number in numbers)
    assert next(results) == 0.5 and next(numbers) <= 14


def test_results_are_handed_over_while_a_stream_pauses(workers):
    seen, ticks = [], []

    def stream():
        yield Task(errands.nap, 0.2)
        while not seen:
            yield None

    def then(task, result):
        return Task(errands.nap, 0) if result else None

    for _, result in workers.run(stream(), then, lambda: ticks.append(1)):
        seen.append(result)
    assert seen == [0] and len(ticks) > 3


def test_only_what_keeps_ending_its_worker_is_blamed(workers, tmp_path):
    unlucky = str(tmp_path / "killed.once")
    (names,) = workers.map([Task(errands.decode, ("a", "crash", unlucky, "hang", "memory", "b"), blame=errands.blame)])
    assert names[::5] == ("a", "b") and names[2] == unlucky
    assert "crashed (Segmentation fault" in names[1] and "no progress for 0.3 s" in names[3] and "memory" in names[4]


def test_a_failure_shows_its_cause(workers):
    with pytest.raises(StorageError, match="the disk is gone"):
        list(workers.map([Task(errands.fail, "storage")]))
    with pytest.raises(RuntimeError, match=r"(?s)errands\.py.*KeyError: 'a bug'"):
        list(workers.map([Task(errands.fail, "bug")]))
    with pytest.raises(PatchweaveError, match=r"keep dying \(status 3\). out of luck"):
        list(workers.map([Task(errands.fail, "exit", blame=errands.blame)]))


def test_workers_have_the_users_home(workers):
    assert next(workers.map([Task(errands.environment, "HOME")]))[1] == os.environ["HOME"]


@pytest.mark.parametrize(
    ("ray", "seconds", "name"),
    [
        (None, 119, "processes"),
        ("off", math.inf, "processes"),
        pytest.param(None, 121, "ray", marks=pytest.mark.slow),
        pytest.param(None, math.inf, "ray", marks=pytest.mark.slow),
    ],
)
def test_the_first_estimate_chooses_the_executor(ray, seconds, name):
    with Workers(JobSettings(workers=2, ray=ray), 60) as workers:
        assert workers.name is None
        workers.start(seconds), workers.start(0), workers.start(math.inf)
        assert workers.name == name


def test_a_first_worker_can_start_before_anything_heavy_is_imported():
    program = "import sys, patchweave.executors.workers; print({'numpy', 'pyarrow', 'ray'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
