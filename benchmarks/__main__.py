"""Times this package beside its peers on the device that JAX finds."""

import argparse
import json
import shutil
import sys
import tempfile
from pathlib import Path

from benchmarks.suite import NETWORKS, Suite

CPU_PARTS = (
    "steps",
    "prediction",
    "commands",
    "interfaces",
    "time_to_accuracy",
    "overheads",
    "methods",
    "augmentation",
    "feed",
    "evaluation",
    "losses",
    "start_up",
)
# What depends on the GPU, and fits a short loan of one.
GPU_PARTS = ("agreement", "steps", "profile", "fast_recipe")
PEERS = {
    "openvino": "OpenVINO",
    "compiled": "PyTorch compiled",
    "eager": "PyTorch",
    "onnx_runtime": "ONNX Runtime",
    "graphed": "CUDA graph",
    "tuned": "Tuned",
    "usb": "USB",
    "python": "`train` in Python",
}


def duration(seconds):
    return f"{seconds:.3g} s" if seconds >= 1 else f"{1000 * seconds:.3g} ms"


def cells(name, figures, peers):
    """Returns a row of the table."""
    ours = figures["ours"]["seconds"]
    row = [name, duration(ours)]
    for peer in peers:
        seconds = figures[peer]["seconds"]
        row += [duration(seconds), f"{seconds / ours:.2f}"]
    row.append(duration(figures["floor"]) if "floor" in figures else "")
    peaks = (figures.get(n, {}).get("peak_bytes") for n in ("ours", *peers))
    return [*row, " / ".join(f"{peak / 1e9:.1f}" for peak in peaks if peak)]


def report(results):
    """Returns Markdown: a table for each set of peers, and then the other figures."""
    tables, lines = {}, []
    for name, figures in results.items():
        if "ours" in figures:
            peers = tuple(peer for peer in PEERS if peer in figures)
            tables.setdefault(peers, []).append(cells(name, figures, peers))
    for peers, rows in tables.items():
        titles = [title for peer in peers for title in (PEERS[peer], "Ratio")]
        head = ["", "Ours", *titles, "Floor", "Peak GB"]
        rows = (head, ["---"] * len(head), *rows)
        lines += ["", *(f"| {' | '.join(row)} |" for row in rows)]
    for name, figures in results.items():
        if "ours" not in figures:
            lines.append(f"\n{name}:")
            for key, x in figures.items():
                lines.append(
                    f"- {key}: {x:.3g}" if isinstance(x, float) else f"- {key}: {x}"
                )
    return "\n".join(lines) + "\n"


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "--peer",
        metavar="PYTHON",
        help="one with benchmarks/requirements.txt installed",
    )
    parser.add_argument(
        "--parts",
        nargs="+",
        choices=CPU_PARTS + tuple(x for x in GPU_PARTS if x not in CPU_PARTS),
        help=f"default on a GPU: {' '.join(GPU_PARTS)}",
    )
    parser.add_argument(
        "--networks", nargs="+", choices=NETWORKS, help="default on a GPU: wrn-28-2"
    )
    parser.add_argument(
        "--cifar10", default="tfds:cifar10", metavar="DATASET", help="for accuracy"
    )
    parser.add_argument("--turns", type=int, default=3, help="for each side of a row")
    parser.add_argument("--output", type=Path, default=Path("runs/benchmarks"))
    options = parser.parse_args()
    if options.peer and not shutil.which(options.peer):
        parser.error(f"there is no program {options.peer}")
    peer = options.peer and str(Path(shutil.which(options.peer)).absolute())

    output = options.output.absolute()
    output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        choices = options.turns, options.networks, options.cifar10
        suite = Suite(Path(scratch), output, peer, *choices)
        results = {"hardware": suite.hardware}
        for part in options.parts or (CPU_PARTS if suite.on_cpu else GPU_PARTS):
            for name, figures in getattr(suite, part)():
                print("Measured", name, flush=True)
                results[name] = figures
                (output / "results.json").write_text(json.dumps(results, indent=2))
                (output / "results.md").write_text(report(results))
    print(report(results))
    sys.exit(any("failed" in figures for figures in results.values()))


if __name__ == "__main__":
    main()
