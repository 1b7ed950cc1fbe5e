import http.server
import json
import shutil
import threading

import jax
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from PIL import Image
from sklearn.datasets import load_sample_image

from fullmatch_jax import files
from fullmatch_jax.config import as_config
from fullmatch_jax.data.dataset import Reading
from fullmatch_jax.errors import InputError
from fullmatch_jax.experiment.network import Network, find_source
from fullmatch_jax.fitting import settings
from fullmatch_jax.models import pretrained
from fullmatch_jax.runtime import devices
from fullmatch_jax.training import optimizers
from tests import helpers
from tests.helpers import BACKBONES, SIGLIP


def features(name, side, precision="float32", **settings):
    config = as_config({"model": f"pretrained:{name}", "image_size": side} | settings)
    network = Network(
        config, 2, 3, source=pretrained.find(str(name)), precision=precision
    )
    photo = Image.fromarray(load_sample_image("china.jpg"))
    pixels = np.asarray(photo.resize((side, side), Image.Resampling.BILINEAR))
    mesh = jax.sharding.Mesh(devices.create_mesh().devices[:1], ("batch",))
    apply = jax.jit(network.whole(mesh).apply, static_argnames="method")
    return apply(
        network.pretrained_variables(frozen=False), pixels[None], method="features"
    )[0]


@pytest.mark.parametrize(
    ("name", "side"),
    [
        ("dinov2", 8),
        ("vit", 20),
        ("siglip", 8),
        (SIGLIP, 160),
        ("facebook/dinov2-small", 168),
        ("facebook/dinov2-base", 168),
        ("timm/resnet18.a1_in1k", 224),
        ("timm/resnet50.a1_in1k", 224),
        ("google/vit-base-patch16-224", 224),
    ],
)
def test_a_backbone_agrees_with_pytorch_on_a_photo(name, side):
    folder = helpers.find_backbone(name).folder
    expected = np.load(BACKBONES / "features.npz")[name]
    np.testing.assert_allclose(features(folder, side), expected, rtol=0, atol=1e-3)
    error = features(folder, side, "bfloat16") - expected
    assert 1e-4 < np.linalg.norm(error) / np.linalg.norm(expected) < 0.03


def test_siglips_text_tower_agrees_with_pytorch():
    texts = ["a photo of a Crème-brûlée,  (small).", "long " * 80]
    found = helpers.find_backbone(SIGLIP).embed_text(texts)
    np.testing.assert_allclose(
        found, np.load(BACKBONES / "features.npz")["text"], atol=1e-3
    )


def test_a_copy_of_siglip_is_its_image_tower(tmp_path):
    source = helpers.find_backbone("siglip")
    source.copy_to(files.absolute_path(tmp_path / "first"))
    copy = shutil.copytree(tmp_path / "first", tmp_path / "copy")
    names = safetensors.numpy.load_file(copy / "model.safetensors")
    assert all(name.startswith("vision_model.") for name in names)
    assert pretrained.find(str(copy)).fingerprint == source.fingerprint
    np.testing.assert_array_equal(features(copy, 8), features(source.folder, 8))


@pytest.mark.parametrize("name", ["dinov2", "siglip", "timm/resnet18.a1_in1k"])
def test_rich_features_start_with_the_backbones_own(name):
    source = helpers.find_backbone(name)
    own, rich = (features(source.folder, 64, rich_features=x) for x in (False, True))
    assert rich.shape == (source.architecture.rich_width,)
    expected = own / np.linalg.norm(own) / 2**0.5
    np.testing.assert_allclose(
        rich[: len(own)] / np.linalg.norm(rich), expected, atol=1e-5
    )


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(BACKBONES / "dinov2", tmp_path / "copy")


def test_weights_saved_as_bfloat16_load(copy):
    tensors = safetensors.numpy.load_file(copy / "model.safetensors")
    halved = {name: x.astype(ml_dtypes.bfloat16) for name, x in tensors.items()}
    safetensors.numpy.save_file(halved, copy / "model.safetensors")
    expected = np.load(BACKBONES / "features.npz")["dinov2"]
    np.testing.assert_allclose(features(copy, 8), expected, atol=0.05)


def test_a_backbone_that_cannot_be_used_says_why(copy):
    settings = json.loads((copy / "config.json").read_text())
    (copy / "config.json").write_text(json.dumps(settings | {"model_type": "swin"}))
    with pytest.raises(InputError, match="its kind is swin"):
        features(copy, 8)
    (copy / "config.json").write_text(json.dumps(settings | {"num_hidden_layers": 3}))
    with pytest.raises(InputError, match=r"weights.*layer\.2"):
        features(copy, 8)
    (copy / "model.safetensors").rename(copy / "pytorch_model.bin")
    with pytest.raises(InputError, match=r"has no model\.safetensors"):
        features(copy, 8)


def test_adamw_warms_up_decays_by_layer_and_spares_the_positions():
    settings = {"optimizer": "adamw", "learning_rate": 1, "layer_decay": 0.5}
    settings |= {"num_steps": 10, "warmup_fraction": 0.2, "weight_decay": 0.5}
    settings["backbone_rate"] = 0.1
    optimizer = optimizers.create_optimizer(
        as_config(settings), ("block1", "block2", "block10")
    )
    one = np.ones((1, 1), np.float32)
    layers = ["stem_positions", "stem", "block1", "block2", "block10", "norm"]
    params = {"backbone": dict.fromkeys(layers, one), "head": one}
    # With a constant gradient, Adam's step is the rate.
    expected = np.array([1 / 16, 1.5 / 16, 1.5 / 8, 1.5 / 4, 1.5 / 2, 1.5 / 2, 1.5])
    expected[:-1] *= 0.1
    state = optimizer.init(params)
    for rate in (0, 0.5, 1, np.cos(7 * np.pi / 128)):
        updates, state = optimizer.update(params, state, params)
        steps = [*(updates["backbone"][name] for name in layers), updates["head"]]
        np.testing.assert_allclose(np.ravel(steps), -rate * expected, rtol=1e-4)


def test_a_backbone_that_wants_no_normalization_gets_none(copy):
    (copy / "preprocessor_config.json").write_text('{"do_normalize": false}')
    source = pretrained.find(str(copy))
    assert (source.architecture.mean, source.architecture.std) == ((0,) * 3, (1,) * 3)
    config, old = (
        as_config({"model": f"pretrained:{copy}"}),
        Reading(always_normalize=True),
    )
    source = find_source(config, files.absolute_path(copy), old, prefer_copy=True)
    assert source.architecture.mean[0] == 0.485


def test_a_transformer_with_large_patches_gets_no_resnets_rate(copy):
    stated = json.loads((copy / "config.json").read_text())
    (copy / "config.json").write_text(json.dumps(stated | {"patch_size": 32}))
    chosen = settings.for_backbone("finetune", pretrained.find(str(copy)))
    assert chosen == {"image_size": 224, "backbone_rate": 0.01}


def test_a_users_model_states_the_order_of_its_layers():
    config = as_config(
        {"model": "custom"}, learning_rate=1, layer_decay=0.5, momentum=0
    )
    params = {"backbone": {"Block_0": np.ones(()), "Block_1": np.ones(())}}

    def update(order):
        optimizer = optimizers.create_optimizer(config, order)
        return optimizer.update(params, optimizer.init(params), params)[0]["backbone"]

    assert update(("Block_0", "Block_1")) == {"Block_0": -0.25, "Block_1": -0.5}
    for order in (None, ("Block_7",)):
        with pytest.raises(InputError, match="layer_order"):
            update(order)


def test_a_model_that_the_hub_withholds_gets_advice(tiny, tmp_path):
    class Gate(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(401)

    with http.server.HTTPServer(("127.0.0.1", 0), Gate) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}"}
        hub |= {"HF_HOME": str(tmp_path), "no_proxy": "127.0.0.1"}
        settings = tiny | {"model": "pretrained:some/model"}
        process = helpers.start(settings, tmp_path / "run", environment=hub)
        output = helpers.finish(process, 2)
        server.shutdown()
    assert "401" in output and "Check the name" in output and "HF_TOKEN" in output
