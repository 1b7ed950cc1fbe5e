"""Compiles the step, and runs it many steps at a time."""

from collections.abc import Callable, Iterator
from itertools import islice, repeat
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh

from fullmatch_jax.methods.interface import Metrics
from fullmatch_jax.runtime import devices
from fullmatch_jax.runtime.cpu import memory
from fullmatch_jax.runtime.gpu.runtime import ONE_CUDA_GRAPH, start_cudnn
from fullmatch_jax.training.step import TrainState

MAX_STEPS = 256

Outcome = tuple[TrainState, Metrics]
# Takes a state and whatever its feed supplies.
Step = Callable[[TrainState, Any], Outcome]
# Takes a state, which it uses up, and a count of at most MAX_STEPS. Returns the state
# after that many steps, and on the host each metric's `[count]` values.
Advance = Callable[[TrainState, int], Outcome]


def repeatedly(step: Step, mesh: Mesh) -> Callable[[TrainState, Any], Advance]:
    """Returns what compiles `step` for a state, and for data that each step gets."""

    def start(state: TrainState, data: Any) -> Advance:
        return step_by_step(compile_step(step, mesh, state, data), repeat(data))

    return start


def compile_step(
    step: Callable[..., Outcome], mesh: Mesh, *arguments: Any, cuda_graph: bool = False
) -> Any:
    """Compiles a step so that the next state takes the memory of the last."""
    options: dict[str, Any] = {"donate_argnums": 0}
    if cuda_graph:
        options["compiler_options"] = ONE_CUDA_GRAPH
    compiled = devices.jit(step, mesh, **options).lower(*arguments).compile()
    memory.release_free_memory()
    return compiled


def step_by_step(step: Step, inputs: Iterator[Any]) -> Advance:
    """Queues a compiled step once for each input, and waits only at the end."""

    def advance(state: TrainState, count: int) -> Outcome:
        history = []
        for supplied in islice(inputs, count):
            state, metrics = step(state, supplied)
            history.append(metrics)
        return state, jax.tree.map(lambda *x: np.stack(x), *jax.device_get(history))

    return advance


def in_one_dispatch(
    step: Step, mesh: Mesh, cuda_graph: bool = False
) -> Callable[[TrainState, Any], Advance]:
    """Is like `repeatedly`, but with a loop that needs the host once for many steps."""
    loop = looped(step)

    def start(state: TrainState, data: Any) -> Advance:
        if cuda_graph:
            start_cudnn(mesh.devices[0])
        program = compile_step(
            loop, mesh, state, data, MAX_STEPS, cuda_graph=cuda_graph
        )

        def advance(state: TrainState, count: int) -> Outcome:
            state, history = program(state, data, count)
            return state, jax.tree.map(lambda x: x[:count], jax.device_get(history))

        return advance

    return start


def looped(step: Step) -> Callable[[TrainState, Any, Array], Outcome]:
    """Repeats `step` a traced number of times, with `[MAX_STEPS]` of each metric.

    One program then serves every dispatch, so neither how a run is cut into dispatches
    nor where it was resumed can change its result.
    """
    step = jax.jit(step)  # So that `eval_shape` and the loop share one trace.

    def run(state: TrainState, data: Any, count: Array) -> Outcome:
        def body(i: Array, carry: Outcome) -> Outcome:
            state, metrics = step(carry[0], data)
            return state, jax.tree.map(lambda a, x: a.at[i].set(x), carry[1], metrics)

        _, metrics = jax.eval_shape(step, state, data)
        history = jax.tree.map(lambda x: jnp.zeros(MAX_STEPS, x.dtype), metrics)
        return lax.fori_loop(0, count, body, (state, history))

    return run
