"""The benchmark's machinery, on processes that only claim a speed."""

import sys

import pytest

from benchmarks import agreement, data, measures, ours, race
from benchmarks.__main__ import report
from fullmatch_jax.config import as_config
from fullmatch_jax.data.sources import load_dataset
from fullmatch_jax.runtime import devices

CLAIMS = """
import sys, time
for step in range(10**6):
    with open("log", "a") as file:
        print('{"step": %d, "steps_per_second": %s}' % (step, sys.argv[1]), file=file)
    time.sleep(0.01)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_race_reports_each_side_and_a_failure(tmp_path):
    def command(name, *arguments):
        return race.Command([sys.executable, "-c", *arguments], tmp_path / name / "log")

    commands = {"ours": command("a", CLAIMS, "50"), "usb": command("b", CLAIMS, "20")}
    timings = race.race(commands, turns=2, seconds=0)
    row = {name: timing._asdict() for name, timing in timings.items()}
    assert "| step | 20 ms | 50 ms | 2.50 |" in report({"step": row})
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        race.race({"ours": command("c", "1 / 0")}, turns=1)


def test_the_floor_counts_resnet_50s_published_arithmetic():
    # torchvision gives 4.09 billion multiplications.
    assert measures.forward_cost("resnet-50", 224)["flops"] == pytest.approx(
        8.18e9, 1e-3
    )


def test_the_parts_that_go_below_train_still_get_their_batches(tiny):
    batch = agreement.make_batch(as_config(tiny), devices.create_mesh())
    assert batch.views["strong"].shape == (8, 8, 8, 3)
    assert len(list(ours.feed(**tiny | {"num_steps": 3}))) == 3


def test_the_generated_splits_have_no_image_in_common(tmp_path):
    dataset = load_dataset(f"folder:{data.photos(tmp_path, count=40)}")
    assert len(dataset.train.labels) == 40 and not dataset.reading.copies
