"""Records what transformers and timm compute, as tests/testdata/backbones.

Run it from the root of a clone, in the benchmarks' peer environment.
"""

from pathlib import Path

import numpy as np
import timm
import torch
import transformers
from PIL import Image
from sklearn.datasets import load_sample_image

FOLDER = Path("tests/testdata/backbones")
TINY = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
TINY |= {"image_size": 12, "patch_size": 4}
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def features(name, side, mean, std):
    photo = Image.fromarray(load_sample_image("china.jpg"))
    pixels = np.asarray(photo.resize((side, side), Image.Resampling.BILINEAR))
    x = torch.tensor((pixels[None] / 255 - mean) / std).float().permute(0, 3, 1, 2)
    if name.startswith("timm/"):
        return timm.create_model(f"hf_hub:{name}", True, num_classes=0).eval()(x)[0]
    model = transformers.AutoModel.from_pretrained(name).eval()
    return model(x, interpolate_pos_encoding=True).last_hidden_state[0, 0]


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    for name, model in {
        "dinov2": transformers.Dinov2Model(transformers.Dinov2Config(**TINY)),
        "vit": transformers.ViTForImageClassification(
            transformers.ViTConfig(**TINY, intermediate_size=24)
        ),
    }.items():
        for parameter in model.parameters():  # Or biases and scales would all be alike.
            parameter += 0.1 * torch.randn_like(parameter)
        model.save_pretrained(FOLDER / name)
    cases = {
        "dinov2": (str(FOLDER / "dinov2"), 8, *IMAGENET),
        "vit": (str(FOLDER / "vit"), 20, 0.5, 0.5),
        "facebook/dinov2-small": ("facebook/dinov2-small", 168, *IMAGENET),
        "google/vit-base-patch16-224": ("google/vit-base-patch16-224", 224, 0.5, 0.5),
        "timm/resnet18.a1_in1k": ("timm/resnet18.a1_in1k", 224, *IMAGENET),
        "timm/resnet50.a1_in1k": ("timm/resnet50.a1_in1k", 224, *IMAGENET),
    }
    outputs = {name: features(*case).numpy() for name, case in cases.items()}
    np.savez(FOLDER / "features.npz", **outputs)
