"""`train` and `evaluate`, through Python and through the command line."""

import inspect
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import flax.linen as nn
import jax
import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import fullmatch_jax
from fullmatch_jax import cli, config, files
from fullmatch_jax.errors import DivergenceError, InputError
from fullmatch_jax.runs.checkpoints import Checkpoints
from fullmatch_jax.runtime import hardware
from tests import helpers


@pytest.fixture(scope="module")
def finished(tiny, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("finished")
    return workdir, fullmatch_jax.train(tiny, workdir)


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished[0], tmp_path / "copy")


def test_a_run_learns_and_records_itself(finished):
    workdir, result = finished
    assert result == json.loads((workdir / "result.json").read_text())
    assert result["step"] == 60 and result["top1"] > 90
    lines = helpers.logged(workdir)
    assert [line["step"] for line in lines] == list(range(5, 61, 5))
    assert result["best_on_test_top1"] == max(line.get("top1", 0) for line in lines)
    terms = [lines[-1][name] for name in ("supervised", "consistency", "anl", "eml")]
    assert lines[-1]["loss"] == pytest.approx(sum(terms))
    assert {"k", "accepted", "pseudo_label_accuracy"} <= lines[-1].keys()
    assert helpers.saved_steps(workdir) == [40, 50, 60]
    assert np.bincount(np.load(workdir / "labeled_indices.npy") % 3).tolist() == [4] * 3
    events = EventAccumulator(str(workdir / "tensorboard")).Reload().Scalars("loss")
    assert [e.value for e in events] == pytest.approx([line["loss"] for line in lines])


def test_evaluate_repeats_the_result_and_writes_nothing(finished, capsys):
    workdir, result = finished
    before = helpers.contents(workdir)
    cli.main(["evaluate", str(workdir)])
    scores = json.loads(capsys.readouterr().out)
    assert scores == {
        name: result[name]
        for name in ("step", "top1", "top5", "balanced_accuracy", "test_loss")
    }
    assert helpers.contents(workdir) == before


def test_a_resume_trims_the_logs_and_may_find_the_data_elsewhere(tiny, finished, copy):
    for step in (50, 60):
        shutil.rmtree(copy / "checkpoints" / str(step))
    with (copy / "metrics.jsonl").open("a") as file:
        file.write('\0\0\0\n{"step": 6')
    moved = helpers.write_npz(copy.parent / "moved.npz")
    assert fullmatch_jax.evaluate(copy, dataset=f"npz:{moved}")["step"] == 40
    fullmatch_jax.train(tiny | {"dataset": f"npz:{moved}", "log_every": 10}, copy)
    helpers.assert_same_state(
        helpers.saved_state(copy), helpers.saved_state(finished[0])
    )
    steps = [*range(5, 41, 5), 50, 60]
    assert [line["step"] for line in helpers.logged(copy)] == steps
    events = EventAccumulator(str(copy / "tensorboard")).Reload().Scalars("loss")
    assert [event.step for event in events] == steps


def test_a_finished_run_only_gives_its_result_again(tiny, finished, copy):
    (copy / "result.json").unlink()
    assert fullmatch_jax.train(tiny, copy) == finished[1]
    assert helpers.logged(copy) == helpers.logged(finished[0])


def test_a_result_outlives_its_checkpoints(tiny, finished, copy):
    shutil.rmtree(copy / "checkpoints")
    with pytest.raises(InputError, match="no checkpoint"):
        fullmatch_jax.evaluate(copy)
    assert not (copy / "checkpoints").exists()
    with pytest.raises(InputError, match="finished run"):
        fullmatch_jax.train(tiny, copy)
    assert helpers.logged(copy) == helpers.logged(finished[0])


def test_labels_alone_from_a_folder_into_the_default_run_folder(
    tiny, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    helpers.write_folder(tmp_path / "my photos")
    changes = {
        "method": "supervised",
        "dataset": "folder:my photos",
        "num_labels": None,
    }
    result = fullmatch_jax.train(tiny | changes)
    assert result["top1"] > 90 and "accepted" not in result
    monkeypatch.chdir(tmp_path.parent)
    scores = fullmatch_jax.evaluate(tmp_path / "runs/my_photos-supervised-all-0")
    assert scores["test_loss"] == result["test_loss"]


def test_another_experiment_is_refused_and_nothing_changes(tiny, copy):
    before = helpers.contents(copy)
    other = helpers.write_npz(
        copy.parent / "other.npz", train_images=helpers.stripes(60, 5)[0]
    )
    np.save(copy.parent / "indices.npy", np.arange(12))
    for changes, message in [
        ({"learning_rate": 0.1}, "learning_rate is 0.03 there and 0.1 here"),
        ({"dataset": f"npz:{other}"}, "train split has fingerprint"),
        ({"labeled_indices": copy.parent / "indices.npy"}, "labeled subset"),
    ]:
        with pytest.raises(InputError, match=message):
            fullmatch_jax.train(tiny | changes, copy)
    with pytest.raises(InputError, match="train split"):
        fullmatch_jax.evaluate(copy, dataset=f"npz:{other}")
    with pytest.raises(InputError, match="holds other files"):
        fullmatch_jax.train(tiny, copy / "tensorboard")
    assert helpers.contents(copy) == before


def test_a_damaged_checkpoint_is_named(copy):
    for path in (copy / "checkpoints/60").rglob("manifest.ocdbt"):
        path.write_bytes(b"damaged")
    with pytest.raises(InputError, match="checkpoints/60"):
        fullmatch_jax.evaluate(copy)


def test_a_run_from_a_newer_release_is_refused(copy):
    record = json.loads((copy / "run.json").read_text())
    (copy / "run.json").write_text(json.dumps(record | {"format_version": 99}))
    with pytest.raises(InputError, match="newer"):
        fullmatch_jax.evaluate(copy)


def test_divergence_keeps_the_last_good_checkpoint(tiny, tmp_path):
    changes = {"method": "supervised", "weight_decay": 1e5, "checkpoint_every": 1}
    with pytest.raises(DivergenceError, match="lower learning_rate") as error:
        fullmatch_jax.train(tiny | changes, tmp_path)
    assert f"step {helpers.saved_steps(tmp_path)[-1]} is kept" in str(error.value)
    assert all(np.isfinite(x).all() for x in helpers.saved_state(tmp_path).values())
    assert not (tmp_path / "result.json").exists()


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--config.num_step=5", "Did you mean num_steps?"),
        ("--config.method=mixmatch", "one of supervised, fixmatch"),
        ("--config.dataset=mnist", "Unknown dataset 'mnist'"),
        ("--config.dataset=npz:missing.npz", "no file"),
        ("--config.model=vgg", "Unknown model"),
        ("--config.num_labels=41", "not a multiple of the 10 classes"),
        ("--config.num_labels=2000", "of class '0', which has 131"),
        ("--config.batch_size=6", "sharded evenly over 4 devices"),
        ("--config.batch_size=0", "whole number from 1"),
        ("--config.num_steps=1.5", "whole number"),
        ("--config.num_steps=1e9", "below 2^32"),
        ("--config.learning_rate=nan", "must be a number"),
        ("--config.flip=maybe", "true or false"),
        ("--config.seed", "needs a value"),
        ("--config=missing.py", "No config 'missing.py'"),
        ("--seed=1", "unrecognized"),
    ],
)
def test_bad_input_gets_one_line_before_any_compiling(
    argument, message, tmp_path, capsys, caplog
):
    with pytest.raises(SystemExit) as stop, jax.log_compiles():
        cli.main(["train", f"--workdir={tmp_path / 'run'}", argument])
    (line,) = capsys.readouterr().err.splitlines()
    assert stop.value.code == 2 and message in line
    assert "Compiling" not in caplog.text
    assert not (tmp_path / "run").exists()


def test_refuses_the_cpu_beside_an_unused_gpu(tiny, copy, monkeypatch):
    monkeypatch.setattr(hardware, "accelerator_extra", lambda: "cuda")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert fullmatch_jax.evaluate(copy)["step"] == 60  # The tests ask for the CPU.
    jax.config.update("jax_platforms", None)
    try:
        with pytest.raises(InputError, match=r"\[cuda\] extra"):
            fullmatch_jax.train(tiny, copy)
    finally:
        jax.config.update("jax_platforms", "cpu")


def zero_some_bytes(checkpoint):
    largest = max(checkpoint.rglob("d/*"), key=lambda path: path.stat().st_size)
    content = bytearray(largest.read_bytes())
    middle = len(content) // 2
    content[middle : middle + 64] = bytes(64)
    largest.write_bytes(content)


def test_a_damaged_checkpoint_is_refused_and_a_resume_falls_back(tiny, tmp_path):
    fullmatch_jax.train(tiny, run := tmp_path / "run")
    expected = helpers.saved_state(run)
    zero_some_bytes(run / "checkpoints/60")
    with pytest.raises(InputError, match="Cannot read the checkpoint"):
        fullmatch_jax.evaluate(run)
    fullmatch_jax.train(tiny, run)
    helpers.assert_same_state(helpers.saved_state(run), expected)
    assert len(list(run.glob("damaged/60-*"))) == 1


def test_a_checkpoint_that_loads_with_other_values_is_refused(tmp_path, monkeypatch):
    with Checkpoints(files.absolute_path(tmp_path), 1) as saved:
        saved.save(1, {"weights": np.ones(4)})
        saved.wait()
        monkeypatch.setattr(
            saved._checkpointer, "load", lambda *_: {"weights": np.eye(4)[0]}
        )
        with pytest.raises(InputError, match="checksum is wrong"):
            saved.restore({"weights": np.ones(4)})


def test_a_new_run_measures_statistics_and_a_stored_one_keeps_its_kind(tiny, tmp_path):
    for name, first in {"measured": {}, "running": {"statistics": "running"}}.items():
        expected = fullmatch_jax.train(tiny | first, run := tmp_path / name)
        shutil.rmtree(run / "checkpoints/60")
        assert fullmatch_jax.train(tiny, run) == expected
        assert fullmatch_jax.load_config(run / "run.json").statistics == name


def test_a_run_is_repeated_from_its_record_and_its_uneven_labels(tiny, tmp_path):
    np.save(tmp_path / "mine.npy", np.arange(13))
    settings = tiny | {"labeled_indices": tmp_path / "mine.npy", "num_labels": None}
    expected = fullmatch_jax.train(
        settings | {"num_steps": 5}, run := tmp_path / "first"
    )
    again = fullmatch_jax.load_config(
        run / "run.json", labeled_indices=run / "labeled_indices.npy"
    )
    assert fullmatch_jax.train(again, tmp_path / "second") == expected


def test_a_run_that_accepts_nothing_says_so(tiny, tmp_path, capsys):
    changes = {"method": "fixmatch", "threshold": 1, "num_steps": 2}
    assert fullmatch_jax.train(tiny | changes, tmp_path)["accepted"] == 0
    assert "No pseudo-label was accepted" in capsys.readouterr().out


def test_imagenet_has_torchssls_recipe():
    found = config.load_config("imagenet")
    assert (found.batch_size, found.unlabeled_ratio, found.threshold) == (128, 1, 0.7)
    assert (found.image_size / found.crop_fraction, found.crop_padding) == (256, 4)


def test_reader_threads_bounds_all_decoding(tiny, tmp_path, monkeypatch):
    sizes, start = [], ThreadPoolExecutor.__init__

    def count(pool, *size, **options):
        if "fullmatch_jax" in inspect.currentframe().f_back.f_globals["__name__"]:
            sizes.extend(size)
        start(pool, *size, **options)

    monkeypatch.setattr(ThreadPoolExecutor, "__init__", count)
    root = helpers.write_folder(tmp_path / "data")
    changes = {"dataset": f"folder:{root}", "reader_threads": 37}
    fullmatch_jax.train(tiny | changes, tmp_path / "run")
    assert len(sizes) >= 3 and set(sizes) == {37}


def test_a_users_batch_norm_is_measured_for_the_ema_weights(tiny, tmp_path):
    class Small(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            x = nn.Dense(4, name="dense")(x.reshape(x.shape[0], -1))
            x = nn.BatchNorm(not train, momentum=0.999, name="norm")(x)
            return nn.Dropout(0.1, deterministic=not train)(x)

    fullmatch_jax.train(tiny, tmp_path, model=Small())
    state = helpers.saved_state(tmp_path)
    pixels = (helpers.stripes(60)[0].reshape(60, -1) / 255 - 0.5) / 0.25
    features = pixels @ state["averaged_params/backbone/dense/kernel"]
    measured = state["batch_stats/backbone/norm/var"]
    np.testing.assert_allclose(measured, features.var(axis=0), rtol=0.03)
