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
    count, start = 0, time.perf_counter()
    for extras in tasks[name](**options):
        count += 1
        if (now := time.perf_counter()) - start > 0.3:
            line = {"steps_per_second": count / (now - start)}
            with log.open("a") as file:
                print(json.dumps(line | (extras() if extras else {})), file=file)
            count, start = 0, now
