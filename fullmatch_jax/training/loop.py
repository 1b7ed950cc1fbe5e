"""The training loop: advance, log, evaluate, save, and stop when asked."""

import math
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import tqdm

from fullmatch_jax.config import Config
from fullmatch_jax.errors import DivergenceError
from fullmatch_jax.evaluation.scores import Scores
from fullmatch_jax.runs import logs
from fullmatch_jax.runs.checkpoints import Checkpoints
from fullmatch_jax.runtime import devices, hosts, signals
from fullmatch_jax.training import dispatch, metrics
from fullmatch_jax.training.step import TrainState

# Long enough to hide the host's work, and short enough to answer Ctrl-C at once.
_DISPATCH_SECONDS = 0.5
# A CPU takes a quarter of a step to map a dispatch's memory, so slow steps share it.
_MIN_STEPS, _MAX_DISPATCH_SECONDS = 16, 4
_WARMUP_STEPS = 4


def run_loop(
    config: Config,
    state: TrainState,
    advance: dispatch.Advance,
    recompute_batch_stats: Callable[[TrainState], TrainState],
    evaluate: Callable[[Any], Scores],
    checkpoints: Checkpoints,
    log: logs.MetricsLog | None,
) -> None:
    """Trains from `state` to the last step, which is always evaluated and saved.

    All hosts must call this, and only the first with a `log`. Batch
    statistics are recomputed before each evaluation and each save.
    """
    step, count, pending = int(state.step), 1, []
    intervals = log_every, eval_every, checkpoint_every = config.intervals

    with signals.deferred() as received, _progress_bar(step, config.num_steps) as bar:
        logged_step, logged_time = step, time.perf_counter()
        while step < config.num_steps:
            count = min(
                count, config.num_steps - step, *(n - step % n for n in intervals)
            )
            start = time.perf_counter()
            state, history = advance(state, count)
            now = time.perf_counter()
            if (bad := np.flatnonzero(~np.isfinite(history["loss"]))).size:
                raise _divergence("loss", step + bad[0] + 1, checkpoints)
            step += count
            pending.append(history)
            bar.update(count)
            count, stop_signal = _agree((now - start) / count, received)

            last = step == config.num_steps
            stop_signal = 0 if last else stop_signal
            saves = last or bool(stop_signal) or step % checkpoint_every == 0
            evaluates = last or step % eval_every == 0
            # With a line at each checkpoint, a resume loses no half-filled average.
            if saves or evaluates or step % log_every == 0:
                values = metrics.summarize(pending)
                values["steps_per_second"] = (step - logged_step) / (now - logged_time)
                logged_step, logged_time, pending = step, now, []
                values |= devices.peak_memory()
                if saves or evaluates:
                    state = recompute_batch_stats(state)
                if evaluates:
                    values |= evaluate(state.variables)
                if not (all(map(math.isfinite, values.values())) and is_finite(state)):
                    raise _divergence("model", step, checkpoints)
                if log:
                    log.write(step, values)
                    _show(bar, step, values)
                    if saves or evaluates:
                        log.publish()
            if saves:
                checkpoints.save(step, state)
            if stop_signal:
                checkpoints.wait()
                bar.write(f"Saved step {step}. Run the same command to resume.")
                raise signals.as_exception(stop_signal)
        checkpoints.wait()


def run_unrecorded(
    state: TrainState, advance: dispatch.Advance, num_steps: int, name: str
) -> TrainState:
    """Trains with no logs or checkpoints, on one host."""
    count = 1
    with _progress_bar(0, num_steps, desc=name, delay=2, leave=False) as bar:
        while (left := num_steps - int(state.step)) > 0:
            start, count = time.perf_counter(), min(count, left)
            state, _ = advance(state, count)
            bar.update(count)
            count, _ = _agree((time.perf_counter() - start) / count, [])
    if not is_finite(state):
        raise DivergenceError(f"{name} diverged. Try a lower learning_rate.")
    return state


def time_a_step(state: TrainState, advance: dispatch.Advance, seconds: float) -> float:
    """Trains for about `seconds`, and returns a step's time, the same on all hosts."""
    # The first steps are slow, and use up the batches that a stream has made ahead.
    state, _ = advance(state, _WARMUP_STEPS)
    total_steps, total_seconds, count = 0, 0.0, 1
    while total_seconds < seconds:
        start = time.perf_counter()
        state, _ = advance(state, count)
        total_seconds += max(hosts.gather(time.perf_counter() - start))
        total_steps += count
        count, _ = _agree(total_seconds / total_steps, [])
    return total_seconds / total_steps


def _agree(seconds_per_step: float, received: list[int]) -> tuple[int, int]:
    """Returns, the same on all hosts, the next dispatch's steps and a signal or 0."""
    seconds = np.clip(
        _MIN_STEPS * seconds_per_step, _DISPATCH_SECONDS, _MAX_DISPATCH_SECONDS
    )
    count = max(1, min(round(seconds / seconds_per_step), dispatch.MAX_STEPS))
    counts, numbers = zip(*hosts.gather([count, max(received, default=0)]), strict=True)
    return min(counts), max(numbers)


@jax.jit
def is_finite(state: TrainState) -> jax.Array:
    """Says whether every number in the state is."""
    return jnp.stack(
        [jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(state)]
    ).all()


def _divergence(what: str, step: int, checkpoints: Checkpoints) -> DivergenceError:
    saved = checkpoints.latest_step
    kept = f"The checkpoint of step {saved} is kept" if saved else "Nothing was saved"
    return DivergenceError(
        f"The {what} became non-finite at step {step}. {kept}. Try a lower "
        "learning_rate or unlabeled_weight, or precision=float32, in a new --workdir."
    )


def _progress_bar(step: int, num_steps: int, **options: Any) -> tqdm.tqdm:
    return tqdm.tqdm(
        initial=step,
        total=num_steps,
        unit="step",
        disable=not hosts.is_first(),
        dynamic_ncols=True,
        smoothing=0.05,
        mininterval=0.2 if sys.stderr.isatty() else 60,  # Spare a job's log file.
        **options,
    )


def _show(bar: tqdm.tqdm, step: int, values: dict[str, float]) -> None:
    shown = {name: values[name] for name in ("loss", "accepted") if name in values}
    bar.set_postfix(shown, refresh=False)
    if "top1" in values:
        bar.write(
            f"Step {step}: loss {values['loss']:.3f}, top-1 {values['top1']:.2f}%"
        )
