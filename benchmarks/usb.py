"""The peer: USB's own networks, augmentation, loaders and steps."""

import argparse
import functools
import importlib.machinery
import multiprocessing
import os
import queue
import sys
import threading
import types
from unittest import mock

import numpy as np
import torch
import torchvision
from PIL import Image

from benchmarks import contestant
from benchmarks.torch_device import CORES, DEVICE, HAS_BFLOAT16

# USB imports these for audio, text, logging and metrics, none of which is timed.
UNUSED = ("aim", "progress", "ruamel", "skimage", "sklearn", "timm", "torchaudio")
UNUSED += ("transformers", "wandb")
NETWORKS = {
    "wrn-28-2": "wrn_28_2",
    "wrn-28-8": "wrn_28_8",
    "wrn-37-2": "wrn_var_37_2",
    "resnet-50": "resnet50",
}


class StandIns:
    """Imports the unused packages as mocks."""

    def find_spec(self, name, path, target=None):
        if name.split(".")[0] in UNUSED or name == "torch.utils.tensorboard":
            return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        return mock.MagicMock(__name__=spec.name, __path__=[])

    def exec_module(self, module):
        pass


def import_usb():
    # The loader's workers must inherit the stand-ins.
    multiprocessing.set_start_method("fork", force=True)
    sys.meta_path.insert(0, StandIns())
    import semilearn

    sys.meta_path.pop(0)
    for name in [name for name in sys.modules if name.split(".")[0] in UNUSED]:
        del sys.modules[name]  # Or torch.compile would take them for the real ones.
    semilearn.datasets.utils.base_dir = "."  # Where it saves the labeled subset.
    return semilearn


def create_algorithm(
    *,
    model,
    image_size,
    batch_size,
    unlabeled_ratio,
    data,
    decoded=True,
    workers=1,
    labeled=None,
    algorithm="fixmatch",
    **changes,
):
    """Builds an algorithm with the settings of USB's classic CIFAR-10 recipe.

    `labeled` has the indices of the labeled images, or else USB draws 40.
    """
    usb = import_usb()
    photos = not data.endswith(".npz")
    if not photos:
        arrays = dict(np.load(data))

        def cifar10(*_, train, **__):
            split = "train" if train else "test"
            return types.SimpleNamespace(
                data=arrays[f"{split}_images"], targets=arrays[f"{split}_labels"]
            )

        torchvision.datasets.CIFAR10 = cifar10
    if labeled is not None:
        others = np.setdiff1d(np.arange(len(arrays["train_labels"])), labeled)
        split = labeled, others
        usb.datasets.utils.sample_labeled_unlabeled_data = lambda *_, **__: split
    hooks = usb.core.hooks

    class Algorithm(usb.algorithms.name2alg[algorithm]):
        def set_dataset(self):
            datasets = super().set_dataset()
            if photos and decoded:
                small = {
                    path: Image.open(path).resize((256, 256))
                    for path in datasets["train_ulb"].data
                }
                for name in ("train_lb", "train_ulb"):
                    datasets[name].loader = small.get
            return datasets

        def register_hook(self, hook, *arguments):
            # Its timer needs CUDA, and the rest run only every so many steps.
            untimed = ("Timer", "Evaluation", "Checkpoint", "Logging")
            if not isinstance(hook, tuple(getattr(hooks, f"{n}Hook") for n in untimed)):
                super().register_hook(hook, *arguments)

        def process_batch(self, **batch):
            names = ("x_lb", "y_lb", "x_ulb_w", "x_ulb_s")
            return {name: batch[name].to(DEVICE, non_blocking=True) for name in names}

    settings = argparse.Namespace(
        **dict.fromkeys(("amp", "resume", "distributed", "use_pretrain"), False),
        **dict.fromkeys(("use_wandb", "use_aim"), False),
        **dict.fromkeys(("use_cat", "hard_label", "include_lb_to_ulb"), True),
        **dict.fromkeys(("save_name", "save_dir", "pretrain_path", "gpu"), None),
        **dict.fromkeys(("clip_grad", "rank", "seed", "num_warmup_iter"), 0),
        **dict.fromkeys(("ulb_loss_ratio", "world_size", "layer_decay"), 1),
        **dict.fromkeys(("lb_imb_ratio", "ulb_imb_ratio"), 1),
        **dict.fromkeys(("num_eval_iter", "num_log_iter", "eval_batch_size"), 256),
        algorithm=algorithm,
        net=model,
        dataset="imagenet" if photos else "cifar10",
        data_dir=os.path.dirname(data),  # noqa: PTH120
        img_size=image_size,
        crop_ratio=0.875,
        num_classes=10,
        num_labels=40,
        ulb_num_labels=None,
        batch_size=batch_size,
        uratio=unlabeled_ratio,
        epoch=1024,
        num_train_iter=2**20,
        train_sampler="RandomSampler",
        num_workers=workers,  # Twice as many serve the unlabeled images.
        optim="SGD",
        lr=0.03,
        momentum=0.9,
        weight_decay=5e-4,
        ema_m=0.999,
        T=0.5,
        p_cutoff=0.95,
    )
    vars(settings).update(changes)
    torch.backends.cudnn.benchmark = True
    built = Algorithm(settings, find_network(usb, model))
    built.model.to(DEVICE)
    built.ema_model.to(DEVICE)
    return built


def find_network(usb, model):
    """Returns what builds a network, given `num_classes`."""
    if model in NETWORKS:
        return getattr(usb.nets, NETWORKS[model])
    depth, width = map(int, model.split("-")[1:])
    sizes = {"first_stride": 1, "depth": depth, "widen_factor": width}
    return functools.partial(usb.nets.wrn.wrn.WideResNet, **sizes)


def tune(algorithm, compiled=False):
    """Adds bfloat16, channels-last and one fused EMA, whose weights it returns."""
    algorithm.use_cat = False  # USB's own switch for a weak pass with no gradient.
    algorithm.amp_cm = functools.partial(
        torch.autocast, DEVICE, torch.bfloat16, enabled=HAS_BFLOAT16
    )
    model = algorithm.model.to(memory_format=torch.channels_last)
    model.register_forward_pre_hook(
        lambda _, inputs: inputs[0].contiguous(memory_format=torch.channels_last)
    )
    if compiled:
        model.forward = torch.compile(model.forward, dynamic=False)
    weights = [weight.data for weight in model.parameters()]
    averages = [weight.clone() for weight in weights]
    algorithm.hooks_dict["EMAHook"].after_train_step = lambda _: torch._foreach_lerp_(
        averages, weights, 1 - algorithm.ema_m
    )
    return averages


def after_each_step(algorithm, function):
    hook = sys.modules["semilearn"].core.hooks.Hook()
    hook.after_train_step = function
    algorithm.register_hook(hook, None, "LOWEST")


def train(tuned=False, compiled=False, **options):
    algorithm = create_algorithm(workers=max(CORES // 2, 1) if tuned else 1, **options)
    if tuned:
        tune(algorithm, compiled)
    # USB's loop never returns, so it runs beside this one and reports each step.
    steps = queue.SimpleQueue()
    after_each_step(algorithm, steps.put)
    threading.excepthook = lambda error: (
        sys.excepthook(*error[:3]),
        os._exit(1),
    )
    threading.Thread(target=algorithm.train, daemon=True).start()
    while steps.get():
        yield peak_memory if DEVICE == "cuda" else None


def peak_memory():
    return {"peak_device_bytes": torch.cuda.max_memory_allocated()}


def feed(**options):
    loaders = create_algorithm(workers=max(CORES // 2, 1), **options).loader_dict
    while True:
        for _ in zip(loaders["train_lb"], loaders["train_ulb"], strict=False):
            yield


def augment(data):
    """Crops, flips and distorts each image, without the conversion to a tensor."""
    images = [Image.fromarray(x) for x in np.load(data)["train_images"][:64]]
    side = images[0].width
    steps = torchvision.transforms
    strong = steps.Compose(
        [
            steps.RandomCrop(side, padding=4, padding_mode="reflect"),
            steps.RandomHorizontalFlip(),
            import_usb().datasets.augmentation.RandAugment(3, 5),
        ]
    )
    while True:
        for image in images:
            strong(image)
        yield


def evaluate(model, data):
    """Scores normalized tensors that are already on the device."""
    network = find_network(import_usb(), model)(num_classes=10)
    network.to(DEVICE).eval()
    images = torch.tensor(np.load(data)["test_images"], device=DEVICE)
    images = images.permute(0, 3, 1, 2).contiguous() / 255
    with torch.no_grad():
        while True:
            for batch in images.split(256):
                network(batch)["logits"].argmax(-1).cpu()
            yield


if __name__ == "__main__":
    contestant.main({task.__name__: task for task in (train, feed, augment, evaluate)})
