"""The peers of `predict`: a backbone in other runtimes, from JPEG files."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from benchmarks import contestant
from benchmarks.torch_device import CORES, DEVICE, HAS_BFLOAT16

BATCH_SIZE = 8 if DEVICE == "cpu" else 64


class Backbone(torch.nn.Module):
    """Maps uint8 `[batch, height, width, 3]` to features."""

    def __init__(self, name):
        super().__init__()
        if name.startswith("timm/"):
            import timm

            options = {"pretrained": True, "num_classes": 0}
            self.model = timm.create_model(f"hf_hub:{name}", **options)
        else:
            import transformers

            self.model = transformers.AutoModel.from_pretrained(name)
        self.eval().requires_grad_(False)

    def forward(self, pixels):
        dtype = next(self.parameters()).dtype
        output = self.model(pixels.permute(0, 3, 1, 2).to(dtype) / 255)
        return output if torch.is_tensor(output) else output.last_hidden_state[:, 0]


def eager(name, example, compiled=False):
    """PyTorch with bfloat16 weights, which is faster than autocast."""
    dtype = torch.bfloat16 if HAS_BFLOAT16 else torch.float32
    model = Backbone(name).to(DEVICE, dtype, memory_format=torch.channels_last)
    if compiled:  # Freezing folds batch norm, and packs the weights for oneDNN.
        torch._inductor.config.freezing = True
        model = torch.compile(model, dynamic=False)
    return lambda pixels: [
        model(x.to(DEVICE)).cpu() for x in torch.from_numpy(pixels).split(BATCH_SIZE)
    ]


def compiled(name, example):
    return eager(name, example, compiled=True)


def onnx_runtime(name, example):
    """ONNX Runtime in float32: its CPU kernels have no bfloat16."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = CORES
    # Or its idle threads would take the cores from the decoder.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(export(name, example), options)
    return lambda pixels: [
        session.run(None, {"pixels": pixels[i : i + BATCH_SIZE]})
        for i in range(0, len(pixels), BATCH_SIZE)
    ]


def openvino(name, example):
    """OpenVINO at its own precision, bfloat16 where the CPU has it."""
    import openvino

    model = openvino.Core().read_model(export(name, example))
    model.reshape([1, *example.shape[1:]])
    hint = {"PERFORMANCE_HINT": "LATENCY" if len(example) == 1 else "THROUGHPUT"}
    queue = openvino.AsyncInferQueue(openvino.compile_model(model, "CPU", hint))

    def run(pixels):
        for image in pixels:
            queue.start_async(image[None])
        queue.wait_all()

    return run


def export(name, example):
    """Writes the ONNX file beside the working directory, once for all processes."""
    path = Path("..", f"{Path(name).name}.onnx")
    if not path.exists():
        pixels = torch.from_numpy(example[:1])
        names = {"input_names": ["pixels"], "dynamic_axes": {"pixels": {0: "batch"}}}
        torch.onnx.export(Backbone(name), (pixels,), path, dynamo=False, **names)
    return str(path)


RUNTIMES = {f.__name__: f for f in (eager, compiled, onnx_runtime, openvino)}


@torch.no_grad()
def predict(runtime, backbone, side, data, count):
    paths = sorted(Path(data).glob("*/*"))[:count]

    def load(path):
        image = Image.open(path)
        image.draft(None, (2 * side, 2 * side))  # As ours does.
        return np.asarray(image.resize((side, side), Image.BILINEAR))

    run = RUNTIMES[runtime](backbone, np.stack(list(map(load, paths))))
    with ThreadPoolExecutor(CORES) as pool:
        while True:
            run(np.stack(list(pool.map(load, paths))))
            yield


if __name__ == "__main__":
    contestant.main({"predict": predict})
