"""What a timed process does. It imports nothing, so both environments can use it."""

import json
import sys
import time
from pathlib import Path


def main(tasks):
    """Runs the task that the command line names, until the process is killed.

    A task takes its options and returns an iterator, each item of which is one step.
    """
    name, log, options = sys.argv[1], Path(sys.argv[2]), json.loads(sys.argv[3])
    logged, start = 0, time.perf_counter()
    for step, extras in enumerate(tasks[name](**options), 1):
        if (now := time.perf_counter()) - start > 0.3:
            line = {"step": step, "steps_per_second": (step - logged) / (now - start)}
            with log.open("a") as file:
                print(json.dumps(line | (extras() if extras else {})), file=file)
            logged, start = step, now
