"""An ONNX graph while it is built."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from fullmatch_jax.errors import InputError

# The name of a node's output, or an array that is known when the graph is built.
Value = str | np.ndarray

OPSET = 20  # The first with Gelu. ONNX Runtime reads it from version 1.17.
_MAX_BYTES = 2**31 - 2**24  # Of a protocol buffer, less room for the nodes.


class Graph:
    """The nodes that follow one input, whose first axis is the symbolic batch."""

    def __init__(self, name: str, spec: Any) -> None:
        self._input, self._batch = _declare(name, spec), spec.shape[0]
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[tuple[str, np.ndarray]] = []
        self._numbers = itertools.count()

    def add(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """Appends a node, and returns its output. An input may be a constant."""
        name = f"{operator}_{next(self._numbers)}"
        names = [x if isinstance(x, str) else self._constant(x) for x in inputs]
        self._nodes.append(
            helper.make_node(operator, names, [name], name, **attributes)
        )
        return name

    def sizes(self, sizes: Sequence[Any]) -> Value:
        """Returns an int64 vector of numbers and of multiples of the batch size."""
        if not any(map(is_symbolic, sizes)):
            return np.array(sizes, np.int64)
        factors = [x // self._batch if is_symbolic(x) else 0 for x in sizes]
        offsets = [x - k * self._batch for x, k in zip(sizes, factors, strict=True)]
        if any(map(is_symbolic, factors + offsets)):
            raise NotImplementedError(f"the shape {tuple(sizes)}")
        batch = self.add("Shape", self._input.name, end=1)
        multiples = self.add("Mul", batch, np.array(factors, np.int64))
        return self.add("Add", multiples, np.array(offsets, np.int64))

    def reshape(self, x: Value, shape: Sequence[Any]) -> str:
        """Keeps the shape constant if it can, which lets a runtime optimize more."""
        if sum(map(is_symbolic, shape)) == 1:
            shape = [-1 if is_symbolic(size) else size for size in shape]
        return self.add("Reshape", x, self.sizes(shape))

    def transpose(self, x: Value, axes: Sequence[int]) -> Value:
        if isinstance(x, np.ndarray):
            return x.transpose(axes)
        is_same = list(axes) == sorted(axes)
        return x if is_same else self.add("Transpose", x, perm=list(map(int, axes)))

    def finish(self, outputs: dict[str, tuple[Value, Any]]) -> onnx.ModelProto:
        """Returns the model, given each output's value and its shape and dtype."""
        for name, (value, _) in outputs.items():
            source = self.add("Identity", value)
            self._nodes.append(helper.make_node("Identity", [source], [name], name))
        if sum(x.nbytes for _, x in self._constants) > _MAX_BYTES:
            raise InputError(
                "The model has more than the 2 GB that one ONNX file holds."
            )
        model = helper.make_model_gen_version(
            helper.make_graph(
                self._nodes,
                "classifier",
                [self._input],
                [_declare(name, spec) for name, (_, spec) in outputs.items()],
            ),
            opset_imports=[helper.make_opsetid("", OPSET)],
        )
        model.graph.initializer.extend(
            numpy_helper.from_array(x, name) for name, x in self._constants
        )
        return model

    def _constant(self, value: Any) -> str:
        name = f"constant_{len(self._constants)}"
        self._constants.append((name, np.asarray(value)))
        return name


def is_symbolic(size: Any) -> bool:
    """Says whether an axis's size depends on the batch size."""
    return not isinstance(size, int | np.integer)


def _declare(name: str, spec: Any) -> onnx.ValueInfoProto:
    shape = [str(x) if is_symbolic(x) else x for x in spec.shape]
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(spec.dtype))
    return helper.make_tensor_value_info(name, kind, shape)
