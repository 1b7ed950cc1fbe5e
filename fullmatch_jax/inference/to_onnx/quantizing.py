"""Rounds a model's large products to int8, with ONNX Runtime's static quantizer.

The ranges come from sample images, so an image's result does not depend on its batch.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnxruntime import quantization

from fullmatch_jax.errors import InputError
from fullmatch_jax.inference.to_onnx.running import batches, open_session

_BETWEEN = ("Add", "MaxPool", "Relu")  # Between convolutions, these run in int8 too.
_RANGE_FLOOR = 0.3  # As a fraction of the median channel's.


class _Images(quantization.CalibrationDataReader):
    def __init__(self, pixels: np.ndarray) -> None:
        self._batches = batches(pixels, "Calibrating")

    def get_next(self) -> Any:
        return next(self._batches, None)


def quantize(path: Path, pixels: np.ndarray) -> None:
    """Rewrites an ONNX file in int8, given uint8 images like those that it will see."""
    # This folds batch norm into the convolutions, and cancels transposes.
    quantization.quant_pre_process(path, path, skip_symbolic_shape=True)
    model = onnx.load(path)
    if not (layers := _backbone_layers(model.graph)):
        raise InputError("The model has no layer that int8 would speed up.")
    if dense := [x for x in layers if x.op_type == "MatMul"]:
        _equalize(model, dense, pixels)
        onnx.save(model, path)
    quantization.quantize_static(
        path,
        path,
        _Images(pixels),
        op_types_to_quantize=sorted({x.op_type for x in layers}),
        nodes_to_quantize=[x.name for x in layers],
        per_channel=True,
        # With the eighth bit of the weights, sums overflow on x86 CPUs without VNNI.
        reduce_range=True,
        activation_type=quantization.QuantType.QUInt8,
        extra_options={"OpTypesToExcludeOutputQuantization": ["MatMul"]},
    )


def _backbone_layers(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """Returns the products that run at each position, and what lies between them.

    Those after pooling, as the head's, cost little and so stay exact.
    """
    weights = {x.name for x in graph.initializer}
    ranks = {x.name: len(x.type.tensor_type.shape.dim) for x in graph.value_info}
    layers: list[onnx.NodeProto] = []
    rounded: set[str] = set()
    for node in graph.node:
        is_product = node.op_type in ("Conv", "MatMul") and node.input[1] in weights
        is_between = node.op_type in _BETWEEN and rounded.issuperset(node.input)
        if is_between or (is_product and ranks.get(node.input[0], 0) > 2):
            layers.append(node)
            rounded.update(() if node.op_type == "MatMul" else node.output)
    return layers


def _equalize(
    model: onnx.ModelProto, layers: Sequence[onnx.NodeProto], pixels: np.ndarray
) -> None:
    """Moves half of each input channel's range into the kernel, on a log scale.

    A few of a transformer's channels are far larger than the rest, and would leave
    those only a few levels (Xiao et al., "SmoothQuant", 2023).
    """
    graph, inputs = model.graph, list(dict.fromkeys(x.input[0] for x in layers))
    graph.output.extend(onnx.ValueInfoProto(name=x) for x in inputs)
    session, ranges = (
        open_session(model.SerializeToString()),
        dict.fromkeys(inputs, np.float32(1e-6)),
    )
    del graph.output[-len(inputs) :]
    for batch in batches(pixels, "Equalizing"):
        for name, x in zip(inputs, session.run(inputs, batch), strict=True):
            largest = np.abs(x).reshape(-1, x.shape[-1]).max(axis=0)
            ranges[name] = np.maximum(ranges[name], largest)
    scales = {
        k: np.sqrt(x.clip(_RANGE_FLOOR * np.median(x))) for k, x in ranges.items()
    }
    for name, scale in scales.items():
        graph.initializer.append(numpy_helper.from_array(1 / scale, f"{name}_factor"))
        graph.node.append(
            helper.make_node("Mul", [name, f"{name}_factor"], [f"{name}_even"])
        )
    weights = {x.name: x for x in graph.initializer}
    for layer in layers:
        name, kernel = layer.input
        scaled = scales[name][:, None] * numpy_helper.to_array(weights[kernel])
        weights[kernel].CopyFrom(numpy_helper.from_array(scaled, kernel))
        layer.input[0] = f"{name}_even"
    quantization.onnx_model.ONNXModel(model).topological_sort()
