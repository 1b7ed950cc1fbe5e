"""Runs that are sized by time."""

import shutil

import pytest

import fullmatch_jax
from fullmatch_jax.errors import InputError
from fullmatch_jax.training import loop
from tests import helpers


def test_a_run_takes_the_steps_that_fit_and_resumes_exactly(
    tiny, tmp_path, monkeypatch
):
    monkeypatch.setattr(loop, "time_a_step", lambda *_: 0.5)
    timed, run = tiny | {"minutes": 0.25}, tmp_path / "timed"
    result = fullmatch_jax.train(timed, run)
    assert result == fullmatch_jax.train(tiny | {"num_steps": 30}, tmp_path / "counted")

    monkeypatch.setattr(loop, "time_a_step", lambda *_: 0.1)  # A faster machine.
    shutil.rmtree(run / "checkpoints/30")
    assert fullmatch_jax.train(timed, run) == result
    helpers.assert_same_state(*map(helpers.saved_state, (run, tmp_path / "counted")))
    repeat = fullmatch_jax.load_config(run / "run.json")
    assert (repeat.minutes, repeat.num_steps) == (None, 30)
    assert fullmatch_jax.train(repeat, run) == fullmatch_jax.train(timed, run) == result
    with pytest.raises(InputError, match=r"minutes is 0\.25 there and 0\.5 here"):
        fullmatch_jax.train(timed | {"minutes": 0.5}, run)


def test_the_first_steps_are_not_timed(monkeypatch):
    clock = [0.0]

    def advance(step, count):
        clock[0] += 0.125 * count + (50 if step == 0 else 0)
        return step + count, None

    monkeypatch.setattr(loop.time, "perf_counter", lambda: clock[0])
    assert loop.time_a_step(0, advance, seconds=3) == 0.125
    assert 53 < clock[0] < 55
