"""The peer of `predict`: a backbone in PyTorch and float32, from JPEG files."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from benchmarks import contestant

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@torch.inference_mode()
def predict(backbone, side, data, count):
    if backbone.startswith("timm/"):
        import timm

        model = timm.create_model(f"hf_hub:{backbone}", pretrained=True, num_classes=0)
    else:
        import transformers

        model = transformers.AutoModel.from_pretrained(backbone)
    model = model.eval().to(DEVICE, memory_format=torch.channels_last)
    paths = sorted(Path(data).glob("*/*"))[:count]

    def load(path):
        return np.asarray(Image.open(path).resize((side, side), Image.BILINEAR))

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        while True:
            pixels = torch.from_numpy(np.stack(list(pool.map(load, paths))))
            for batch in pixels.split(8 if DEVICE == "cpu" else 256):
                output = model(batch.to(DEVICE).permute(0, 3, 1, 2) / 255)
                getattr(output, "pooler_output", output).cpu()
            yield


if __name__ == "__main__":
    contestant.main({"predict": predict})
