"""On PYTHONPATH, makes every Python process log the processor time that it spends inside a torch module's forward."""

import os
import sys
import threading
import time
import traceback


def is_in_forward():
    frames = (frame for top in sys._current_frames().values() for frame, _ in traceback.walk_stack(top))
    return any(frame.f_code.co_name == "forward" for frame in frames)


def sample():
    # Line by line, since workers are killed and would never write a total.
    with open(os.environ["ENCODER_CLOCK"], "a", buffering=1) as log:
        before = time.process_time()
        while True:
            time.sleep(0.05)
            if is_in_forward():
                log.write(f"{time.process_time() - before}\n")
            before = time.process_time()


threading.Thread(target=sample, daemon=True).start()
