"""Lets a forked process, such as a DataLoader's worker, reach object stores.

obstore's threads do not survive a fork, so its every call would hang there. A fresh process makes the calls instead.
"""

import functools
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import Any

from patchweave.errors import PatchweaveError


def call_in_fresh_process(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    helper, lock = _helper_of(os.getpid())
    assert helper.stdin and helper.stdout
    with lock:
        pickle.dump((function, arguments, keywords), helper.stdin)
        helper.stdin.flush()
        result = pickle.load(helper.stdout)
    if isinstance(result, PatchweaveError):
        raise result
    return result


@functools.cache
def _helper_of(process_id: int) -> "tuple[subprocess.Popen[bytes], threading.Lock]":
    path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path if entry)
    helper = subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": path},
        start_new_session=True,
    )
    return helper, threading.Lock()


def _serve() -> None:
    """Answer calls until the forked process ends."""
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        function, arguments, keywords = pickle.load(sys.stdin.buffer)
        try:
            result = function(*arguments, **keywords)
        except PatchweaveError as error:
            result = error
        pickle.dump(result, sys.stdout.buffer)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    _serve()
