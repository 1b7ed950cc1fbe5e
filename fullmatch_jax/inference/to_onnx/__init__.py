"""ONNX files, made from the program that JAX traces, so each network is written once.

jax2onnx does the same for more of JAX, but needs an older Orbax than checkpoints do.
"""

import os

# ONNX Runtime would otherwise report on its use to its makers.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
