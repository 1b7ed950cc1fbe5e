"""The ONNX nodes for each of JAX's primitives that an image classifier uses.

A rule maps the graph, an equation and its inputs to its output. It raises
`NotImplementedError` for parameters that it cannot express.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn
from onnx import helper

from fullmatch_jax.inference.to_onnx.graph import Graph, Value

Rule = Callable[..., Value]


def _node(operator: str, **attributes: Any) -> Rule:
    return lambda graph, _, *inputs: graph.add(operator, *inputs, **attributes)


def _reduction(operator: str) -> Rule:
    def rule(graph: Graph, equation: JaxprEqn, x: Value) -> Value:
        axes = graph.sizes(equation.params["axes"])
        return graph.add(operator, x, axes, keepdims=0, noop_with_empty_axes=1)

    return rule


def _shape(variable: Any) -> tuple[Any, ...]:
    return variable.aval.shape


def _dtype(equation: Any) -> np.dtype:
    return equation.outvars[0].aval.dtype


def _require(condition: Any, feature: str) -> None:
    if not condition:
        raise NotImplementedError(feature)


def _cast(graph: Graph, equation: JaxprEqn, x: Value) -> Value:
    return graph.add("Cast", x, to=helper.np_dtype_to_tensor_dtype(_dtype(equation)))


def _batch_size(graph: Graph, equation: JaxprEqn) -> Value:
    size = graph.sizes([equation.params["dim"]])
    return _cast(graph, equation, graph.reshape(size, ()))


def _power(graph: Graph, equation: JaxprEqn, x: Value) -> Value:
    if (exponent := equation.params.get("y", 2)) == 2:
        return graph.add("Mul", x, x)
    return graph.add("Pow", x, np.array(exponent, _dtype(equation)))


def _select(graph: Graph, _: JaxprEqn, which: Value, *cases: Value) -> Value:
    _require(len(cases) == 2, "a choice among more than two arrays")
    condition = graph.add("Cast", which, to=helper.TensorProto.BOOL)
    return graph.add("Where", condition, cases[1], cases[0])


def _reshape(graph: Graph, equation: JaxprEqn, x: Value) -> Value:
    x = graph.transpose(x, equation.params.get("dimensions") or ())
    return graph.reshape(x, _shape(equation.outvars[0]))


def _squeeze(graph: Graph, equation: JaxprEqn, x: Value) -> Value:
    return graph.add("Squeeze", x, graph.sizes(equation.params["dimensions"]))


def _broadcast(graph: Graph, equation: JaxprEqn, x: Value) -> Value:
    shape, kept = equation.params["shape"], equation.params["broadcast_dimensions"]
    if new := [axis for axis in range(len(shape)) if axis not in kept]:
        x = graph.add("Unsqueeze", x, graph.sizes(new))
    if math.prod(shape) == math.prod(_shape(equation.invars[0])):
        return x
    return graph.add("Expand", x, graph.sizes(shape))


def _stack(graph: Graph, equation: JaxprEqn, *parts: Value) -> Value:
    axis = equation.params["axis"]
    raised = [graph.add("Unsqueeze", x, graph.sizes([axis])) for x in parts]
    return graph.add("Concat", *raised, axis=axis)


def _window(
    graph: Graph, x: Value, starts: Sequence[Any], ends: Sequence[Any], steps: Any
) -> Value:
    axes = range(len(starts))
    parts = starts, ends, axes, steps or [1] * len(starts)
    return graph.add("Slice", x, *map(graph.sizes, parts))


def _slice(graph: Graph, equation: JaxprEqn, x: Value) -> Value:
    names = "start_indices", "limit_indices", "strides"
    return _window(graph, x, *(equation.params[name] for name in names))


def _gather(graph: Graph, equation: JaxprEqn, x: Value, indices: Value) -> Value:
    """With a symbolic batch, JAX makes a gather of plain indexing such as `x[:, 0]`."""
    _require(np.ndim(indices) == 1, "indexing by an array")
    sizes, shape = equation.params["slice_sizes"], _shape(equation.invars[0])
    starts = [0] * len(sizes)
    axes = equation.params["dimension_numbers"].start_index_map
    for axis, start in zip(axes, indices, strict=True):
        _require(0 <= int(start) <= shape[axis] - sizes[axis], "an index out of bounds")
        starts[axis] = int(start)
    ends = [start + size for start, size in zip(starts, sizes, strict=True)]
    x = _window(graph, x, starts, ends, None)
    return graph.reshape(x, _shape(equation.outvars[0]))


def _pad(graph: Graph, equation: JaxprEqn, x: Value, fill: Value) -> Value:
    before, after, between = zip(*equation.params["padding_config"], strict=True)
    _require(not any(between), "padding between elements")
    pads = before + after
    return graph.add("Pad", x, graph.sizes(pads), fill) if any(pads) else x


def _product(graph: Graph, equation: JaxprEqn, left: Value, right: Value) -> Value:
    (summed_left, summed_right), (shared_left, shared_right) = equation.params[
        "dimension_numbers"
    ]
    shapes = list(map(_shape, equation.invars))
    _require(
        len({x.aval.dtype for x in equation.invars} | {_dtype(equation)}) == 1,  # type: ignore[attr-defined]
        "a product of mixed precision",
    )
    rows, columns = (
        [axis for axis in range(len(shape)) if axis not in used]
        for shape, used in zip(
            shapes,
            (summed_left + shared_left, summed_right + shared_right),
            strict=True,
        )
    )
    left = graph.transpose(left, [*shared_left, *rows, *summed_left])
    right = graph.transpose(right, [*shared_right, *summed_right, *columns])
    if len(summed_left) == len(columns) == 1 and (len(rows) == 1 or not shared_left):
        return graph.add("MatMul", left, right)

    def merged(shape: Sequence[Any], *groups: Sequence[int]) -> list[Any]:
        return [math.prod(shape[axis] for axis in group) for group in groups]

    left = graph.reshape(left, merged(shapes[0], shared_left, rows, summed_left))
    right = graph.reshape(right, merged(shapes[1], shared_right, summed_right, columns))
    return graph.reshape(graph.add("MatMul", left, right), _shape(equation.outvars[0]))


def _pads(padding: Sequence[tuple[int, int]]) -> list[int]:
    _require(np.min(padding) >= 0, "negative padding")
    return np.ravel(padding, "F").tolist()


def _convolution(graph: Graph, equation: JaxprEqn, x: Value, kernel: Value) -> Value:
    params, layout = equation.params, equation.params["dimension_numbers"]
    is_plain = set(params["lhs_dilation"]) == {params["batch_group_count"]} == {1}
    _require(is_plain, "a transposed convolution")
    y = graph.add(
        "Conv",
        graph.transpose(x, layout.lhs_spec),
        graph.transpose(kernel, layout.rhs_spec),
        strides=params["window_strides"],
        pads=_pads(params["padding"]),
        dilations=params["rhs_dilation"],
        group=params["feature_group_count"],
    )
    return graph.transpose(y, np.argsort(layout.out_spec).tolist())


def _pooling(graph: Graph, equation: JaxprEqn, x: Value) -> Value:
    params = equation.params
    window, strides = params["window_dimensions"], params["window_strides"]
    padding, dilations = params["padding"], params["base_dilation"]
    ones = {*window[::3], *strides[::3], *dilations, *params["window_dilation"]}
    is_spatial = len(window) == 4 and ones == {1} and not np.any(padding[::3])
    _require(is_spatial, "pooling over other axes than height and width")
    x = graph.transpose(x, (0, 3, 1, 2))
    sizes = {"kernel_shape": window[1:3], "strides": strides[1:3]}
    sizes["pads"] = _pads(padding[1:3])
    if equation.primitive.name == "reduce_window_max":
        y = graph.add("MaxPool", x, **sizes)
    else:
        mean = graph.add("AveragePool", x, count_include_pad=1, **sizes)
        y = graph.add("Mul", mean, np.array(math.prod(window), _dtype(equation)))
    return graph.transpose(y, (0, 2, 3, 1))


_SAME_NAME = "abs add and ceil cos div erf exp floor log max min mul neg not or pow"
_SAME_NAME += " sign sin sqrt sub tanh"

PRIMITIVES: dict[str, Rule] = {
    **{name: _node(name.title()) for name in _SAME_NAME.split()},
    "logistic": _node("Sigmoid"),
    "eq": _node("Equal"),
    "ge": _node("GreaterOrEqual"),
    "gt": _node("Greater"),
    "le": _node("LessOrEqual"),
    "lt": _node("Less"),
    "ne": lambda graph, _, *x: graph.add("Not", graph.add("Equal", *x)),
    "rsqrt": lambda graph, _, x: graph.add("Reciprocal", graph.add("Sqrt", x)),
    "square": _power,
    "integer_pow": _power,
    "select_n": _select,
    "convert_element_type": _cast,
    "dim_as_value": _batch_size,
    "reduce_sum": _reduction("ReduceSum"),
    "reduce_max": _reduction("ReduceMax"),
    "reduce_min": _reduction("ReduceMin"),
    "reshape": _reshape,
    "squeeze": _squeeze,
    "broadcast_in_dim": _broadcast,
    "transpose": lambda graph, y, x: graph.transpose(x, y.params["permutation"]),
    "concatenate": lambda graph, y, *x: graph.add(
        "Concat", *x, axis=y.params["dimension"]
    ),
    "stack": _stack,
    "slice": _slice,
    "gather": _gather,
    "pad": _pad,
    "dot_general": _product,
    "conv_general_dilated": _convolution,
    "reduce_window_max": _pooling,
    "reduce_window_sum": _pooling,
}

# Compiled functions, by name, for which a runtime has one kernel in place of several.
FUNCTIONS: dict[str, Rule] = {
    "relu": _node("Relu"),
    "exact_gelu": _node("Gelu"),
    "tanh_gelu": _node("Gelu", approximate="tanh"),
    "attention_softmax": _node("Softmax"),
    "last_axis_layer_norm": lambda graph, _, x, scale, bias, epsilon: graph.add(
        "LayerNormalization", x, scale, bias, epsilon=float(epsilon)
    ),
}
