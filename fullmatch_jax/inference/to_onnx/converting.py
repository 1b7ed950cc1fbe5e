"""Walks a traced program, and has `primitives` turn each equation into nodes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import onnx
from jax import Array
from jax.extend import core

from fullmatch_jax.errors import InputError
from fullmatch_jax.inference.to_onnx.graph import Graph, Value, is_symbolic
from fullmatch_jax.inference.to_onnx.primitives import FUNCTIONS, PRIMITIVES

INPUT = "images"

_CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint"}
_CALLS |= {"remat2"}
_IDENTITIES = {"copy", "optimization_barrier", "stop_gradient"}


def convert(
    function: Callable[[Any, Array], Mapping[str, Array]],
    variables: Any,
    spec: jax.ShapeDtypeStruct,
) -> onnx.ModelProto:
    """Converts `function(variables, images)`, which returns its outputs by name.

    Args:
        function: Of JAX.
        variables: They become constants.
        spec: Of the images, with a symbolic batch size.
    """
    with nn.intercept_methods(_name_layer_norms):
        program, specs = jax.make_jaxpr(function, return_shape=True)(variables, spec)
    graph, weights = Graph(INPUT, spec), map(np.asarray, jax.tree.leaves(variables))
    try:
        values = _run(graph, program, [*weights, INPUT])
    except NotImplementedError as error:
        raise InputError(
            f"The model uses {error}, which the export to ONNX lacks. The formats jax "
            "and savedmodel have it."
        ) from error
    named = jax.tree.unflatten(jax.tree.structure(specs), values)
    return graph.finish({name: (named[name], specs[name]) for name in specs})


def _run(graph: Graph, program: Any, inputs: Sequence[Value]) -> list[Value]:
    jaxpr, constants = (
        getattr(program, "jaxpr", program),
        getattr(program, "consts", ()),
    )
    known = dict(zip(jaxpr.invars, inputs, strict=True))
    known |= zip(jaxpr.constvars, map(np.asarray, constants), strict=True)

    def read(variable: Any) -> Value:
        if isinstance(variable, core.Literal):
            return np.asarray(variable.val, variable.aval.dtype)  # type: ignore[attr-defined]
        return known[variable]

    for equation in jaxpr.eqns:
        outputs = _apply(graph, equation, list(map(read, equation.invars)))
        known |= zip(equation.outvars, outputs, strict=True)
    return list(map(read, jaxpr.outvars))


def _apply(graph: Graph, equation: Any, inputs: list[Value]) -> Sequence[Value]:
    name, params = equation.primitive.name, equation.params
    if name in _IDENTITIES:
        return inputs
    if name == "jit" and params["name"] in FUNCTIONS:
        return [FUNCTIONS[params["name"]](graph, equation, *inputs)]
    if name in _CALLS:
        return _run(graph, params.get("jaxpr") or params["call_jaxpr"], inputs)
    sizes = [size for x in equation.outvars for size in x.aval.shape]
    is_constant = not any(isinstance(x, str) for x in inputs) and name != "dim_as_value"
    if is_constant and not any(map(is_symbolic, sizes)):
        return jax.tree.leaves(
            jax.device_get(equation.primitive.bind(*inputs, **params))
        )
    if any(x.aval.dtype == "bfloat16" for x in equation.outvars):
        raise NotImplementedError("bfloat16")  # ONNX Runtime has few kernels for it.
    if name not in PRIMITIVES:
        raise NotImplementedError(f"JAX's {name}")
    return [PRIMITIVES[name](graph, equation, *inputs)]


def _name_layer_norms(call: Any, args: Any, kwargs: Any, context: Any) -> Any:
    """Traces a plain `nn.LayerNorm` as a function that `FUNCTIONS` knows."""
    module = context.module
    if (
        type(module) is not nn.LayerNorm
        or context.method_name != "__call__"
        or kwargs
        or (module.reduction_axes, module.feature_axes) != (-1, -1)
        or not (module.use_scale and module.use_bias)
    ):
        return call(*args, **kwargs)
    params = module.variables["params"]
    return last_axis_layer_norm(*args, params["scale"], params["bias"], module.epsilon)


@jax.jit
def last_axis_layer_norm(x: Array, scale: Array, bias: Array, epsilon: float) -> Array:
    return jax.nn.standardize(x, epsilon=epsilon) * scale + bias
