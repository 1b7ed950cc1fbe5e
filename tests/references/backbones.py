"""Records what transformers and timm compute, as tests/testdata/backbones.

Run it from the root of a clone, in the benchmarks' peer environment.
"""

import string
from pathlib import Path

import numpy as np
import sentencepiece
import timm
import torch
import transformers
from PIL import Image
from sklearn.datasets import load_sample_image

FOLDER = Path("tests/testdata/backbones")
TINY = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
TINY |= {"image_size": 12, "patch_size": 4}
SIGLIP = "google/siglip-base-patch16-224"
TEXTS = ["a photo of a Crème-brûlée,  (small).", "long " * 80]
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def features(name, side, mean, std):
    photo = Image.fromarray(load_sample_image("china.jpg"))
    pixels = np.asarray(photo.resize((side, side), Image.Resampling.BILINEAR))
    x = torch.tensor((pixels[None] / 255 - mean) / std).float().permute(0, 3, 1, 2)
    if name.startswith("timm/"):
        return timm.create_model(f"hf_hub:{name}", True, num_classes=0).eval()(x)[0]
    model = transformers.AutoModel.from_pretrained(name).eval()
    if "siglip" in name:
        return model.vision_model(x, interpolate_pos_encoding=True).pooler_output[0]
    return model(x, interpolate_pos_encoding=True).last_hidden_state[0, 0]


def text_features(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = tokenizer(
        TEXTS, padding="max_length", truncation=True, return_tensors="pt"
    )
    model = transformers.AutoModel.from_pretrained(name).eval()
    return model.text_model(tokens["input_ids"]).pooler_output


def tiny_siglip():
    """Writes a tokenizer, and returns a model for it."""
    folder = FOLDER / "siglip"
    folder.mkdir(exist_ok=True)
    with (folder / "spiece.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter([string.ascii_lowercase, "a photo of"]),
            model_writer=file,
            model_type="char",
            vocab_size=30,
            normalization_rule_name="identity",
        )
    tower = {key: TINY[key] for key in list(TINY)[:3]} | {"intermediate_size": 24}
    return transformers.SiglipModel(
        transformers.SiglipConfig(
            text_config=tower
            | {"vocab_size": 30, "bos_token_id": 1, "eos_token_id": 2},
            vision_config=tower | TINY,
        )
    )


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    for name, create in {
        "dinov2": lambda: transformers.Dinov2Model(transformers.Dinov2Config(**TINY)),
        "vit": lambda: transformers.ViTForImageClassification(
            transformers.ViTConfig(**TINY, intermediate_size=24)
        ),
        "siglip": tiny_siglip,
    }.items():
        if (FOLDER / name).exists():  # Tests were written around its random weights.
            continue
        model = create()
        for parameter in model.parameters():  # Or biases and scales would all be alike.
            parameter += 0.1 * torch.randn_like(parameter)
        model.save_pretrained(FOLDER / name)
    cases = {
        "dinov2": (str(FOLDER / "dinov2"), 8, *IMAGENET),
        "vit": (str(FOLDER / "vit"), 20, 0.5, 0.5),
        "siglip": (str(FOLDER / "siglip"), 8, 0.5, 0.5),
        SIGLIP: (SIGLIP, 160, 0.5, 0.5),
        "facebook/dinov2-base": ("facebook/dinov2-base", 168, *IMAGENET),
        "facebook/dinov2-small": ("facebook/dinov2-small", 168, *IMAGENET),
        "google/vit-base-patch16-224": ("google/vit-base-patch16-224", 224, 0.5, 0.5),
        "timm/resnet18.a1_in1k": ("timm/resnet18.a1_in1k", 224, *IMAGENET),
        "timm/resnet50.a1_in1k": ("timm/resnet50.a1_in1k", 224, *IMAGENET),
    }
    outputs = {name: features(*case).numpy() for name, case in cases.items()}
    outputs["text"] = text_features(SIGLIP).numpy()
    np.savez(FOLDER / "features.npz", **outputs)
