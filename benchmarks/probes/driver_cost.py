"""Runs a patchweave command in this process, and then prints what the process and its workers spent."""

import json
import os
import re
import time
from pathlib import Path

from patchweave.cli.main import main


def run():
    main()
    # getrusage would count the peak of the process that started this one.
    peak_kb, times = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1], os.times()
    cost = {
        "driver_seconds": time.process_time(),
        "driver_mb": int(peak_kb) * 1024 / 1e6,
        "worker_seconds": times.children_user + times.children_system,
    }
    print(json.dumps(cost))


if __name__ == "__main__":
    run()
