"""The benchmark's parts. Each yields `(row name, figures)`."""

import contextlib
import importlib.util
import itertools
import json
import os
import statistics
import subprocess
import sys
import time

from benchmarks import data, race, time_to_accuracy
from benchmarks.commands import time_commands
from fullmatch_jax import sweeping

# The config, then the labeled batch on a GPU and on a CPU, and the images' side.
NETWORKS = {
    "wrn-28-2": ("cifar10", 64, 16, 32),
    "wrn-28-8": ("cifar100", 64, 8, 32),
    "wrn-37-2": ("stl10", 64, 8, 96),
    "resnet-50": ("imagenet", 128, 8, 224),
}
BACKBONES = {
    "facebook/dinov2-small": 168,
    "google/vit-base-patch16-224": 224,
    "timm/resnet50.a1_in1k": 224,
}
RUNTIMES = ("eager", "compiled", "onnx_runtime", "openvino")
# What makes `cifar10_fast` a run of under a minute on a Hopper GPU.
FAST_ON_A_GPU = {"num_labels": 4000, "eval_every": 4000}
NEVER = dict.fromkeys(("num_steps", "eval_every", "checkpoint_every"), 2**20)


def failure(error):
    """Returns a failed row. The other rows are still worth having."""
    print(error, file=sys.stderr)
    return {"failed": str(error).splitlines()[-1]}


class Suite:
    """Runs the parts in `scratch`, against the USB that `peer_python` can import."""

    def __init__(self, scratch, output, peer_python, turns, networks, cifar10):
        self.scratch, self.output, self.turns = scratch, output, turns
        self.peer_python, self.cifar10 = peer_python, cifar10
        self.folders = (scratch / str(number) for number in itertools.count())
        self.hardware = self.measure("hardware")
        self.on_cpu = self.hardware["platform"] == "cpu"
        self.networks = networks or (NETWORKS if self.on_cpu else ["wrn-28-2"])
        self.has_tensorflow = importlib.util.find_spec("tensorflow") is not None

    def steps(self):
        for model in self.networks:
            config, gpu_batch, cpu_batch, side = NETWORKS[model]
            batch = cpu_batch if self.on_cpu else gpu_batch
            ratio = 1 if config == "imagenet" else 7
            streamed = config == "imagenet" and self.has_tensorflow
            if config == "imagenet":
                path, kind = data.photos(self.scratch), "folder"
            else:
                path, kind = data.arrays(self.scratch, side), "npz"
            shared = {"model": model, "batch_size": batch, "unlabeled_ratio": ratio}
            peer = shared | {"image_size": side, "data": path, "decoded": not streamed}
            ours = shared | {
                "dataset": f"{kind}:{path}",
                "num_labels": 40,
                "feed": "streaming" if streamed else "resident",
                "log_every": (4 if model == "wrn-28-2" else 1) if self.on_cpu else 128,
            }
            commands = {
                "ours": self.trainer(config, **ours),
                "usb": self.task("usb", "train", **peer),
            }
            if self.on_cpu:
                peer["tuned"] = True
                commands["tuned"] = self.task("usb", "train", **peer)
                commands["compiled"] = self.task("usb", "train", compiled=True, **peer)
            else:
                arrays = data.arrays(self.scratch, side)
                commands["graphed"] = self.task(
                    "graphed", "train", data=arrays, **shared
                )
            source = "JPEGs" if streamed else "decoded arrays"
            name = f"{model} step, {batch} + 2 x {batch * ratio} at {side} px, {source}"
            floor = self.floor(model, side, batch * (1 + ratio), batch * ratio)
            yield name, self.race(commands) | {"floor": floor}

    def methods(self):
        """Races every method's step, on the digits' network or on a GPU CIFAR-10's."""
        config, shared = "digits", {"log_every": 20}
        if not self.on_cpu:
            config = "cifar10"
            shared["dataset"] = f"npz:{data.arrays(self.scratch, 32)}"
        commands = {
            cell.row: self.trainer(config, **shared, **cell.settings)
            for cell in sweeping.load_sweep("methods").cells
        }
        for name, timing in race.race(commands, self.turns, seconds=0.5).items():
            yield f"{config} step, {name}", {"ours": timing._asdict()}

    def augmentation(self):
        for side in (32, 224):
            options = {"data": data.arrays(self.scratch, side)}
            commands = {
                name: self.task(name, "augment", **options)._replace(
                    one_core=True, environment={"JAX_PLATFORMS": "cpu"}
                )
                for name in ("ours", "usb")
            }
            yield f"64 strong views at {side} px, one core", self.race(commands)

    def feed(self):
        if self.has_tensorflow:
            path = data.photos(self.scratch)
            shared = {"model": "resnet-50", "image_size": 224, "unlabeled_ratio": 1}
            shared["batch_size"] = 32
            ours = {"dataset": f"folder:{path}", "augmentation": "torchssl"}
            commands = {
                "ours": self.task("ours", "feed", num_labels=40, **ours, **shared),
                "usb": self.task("usb", "feed", data=path, decoded=False, **shared),
            }
            yield "feed, 32 + 2 x 32 at 224 px, JPEGs", self.race(commands)

    def evaluation(self):
        path = data.arrays(self.scratch, 32)
        commands = {
            "ours": self.task("ours", "evaluate", dataset=f"npz:{path}"),
            "usb": self.task("usb", "evaluate", model="wrn-28-2", data=path),
        }
        floor = self.floor("wrn-28-2", 32, 0, 512)
        yield "wrn-28-2 evaluation, 512 images", self.race(commands) | {"floor": floor}

    def prediction(self):
        path = f"{data.photos(self.scratch)}/train"
        for backbone, side in BACKBONES.items():
            for count in (1, 64):
                options = {
                    "backbone": backbone,
                    "side": side,
                    "data": path,
                    "count": count,
                }
                commands = {"ours": self.task("ours", "predict", **options)} | {
                    name: self.task("runtimes", "predict", runtime=name, **options)
                    for name in (RUNTIMES if self.on_cpu else RUNTIMES[:2])
                }
                yield (
                    f"predict {count} JPEG, {backbone}",
                    self.race(commands, seconds=1),
                )

    def interfaces(self):
        """Races `train` in Python against the command, on a large and a small step."""
        arrays = self.classic_settings()
        for config, settings in {
            "cifar10": arrays | {"log_every": 8 if self.on_cpu else 128},
            "cifar10_fast": {"dataset": arrays["dataset"], "num_labels": 40},
        }.items():
            settings = NEVER | {"log_every": 16} | settings
            commands = {
                "ours": race.trainer(config, next(self.folders), settings),
                "python": race.python_trainer(config, next(self.folders), settings),
            }
            timings = race.race(commands, self.turns)
            yield f"{config} step", {name: x._asdict() for name, x in timings.items()}

    def commands(self):
        return time_commands(self.scratch)

    def time_to_accuracy(self):
        try:
            yield from time_to_accuracy.compare(self)
        except RuntimeError as error:
            yield "time to accuracy", failure(error)

    def losses(self):
        for classes in (10, 1000, 20_000):
            command = self.task("ours", "loss", num_classes=classes, batch_size=448)
            name = f"FullMatch's loss and gradient, 448 x {classes}"
            yield name, self.race({"ours": command}, seconds=0.5)

    def start_up(self):
        def first_step(cache):
            command = self.trainer("digits", log_every=1)._replace(
                environment={"XDG_CACHE_HOME": str(self.scratch / cache)}
            )
            start = time.perf_counter()
            with contextlib.closing(race.Runner(command)) as runner:
                runner.wait_for(1)
                return time.perf_counter() - start

        for name in ("cold", "warm"):
            median = statistics.median(first_step(f"cache{i}") for i in range(3))
            yield (
                f"digits, start to first step, {name} cache",
                {"ours": {"seconds": median}},
            )

    def overheads(self):
        for config, steps, settings in [
            ("cifar10", 1 if self.on_cpu else 32, self.classic_settings()),
            ("digits", 10, {}),
        ]:
            options = settings | {"config": config, "steps": steps}
            yield f"{config} overheads", self.measure("overheads", **options)

    def agreement(self):
        errors = self.measure("agreement", **self.classic_settings())
        yield "relative errors against the CPU in float32", errors

    def profile(self):
        options = {"config": "cifar10", "folder": str(self.output / "profile")}
        # Inside a graph, kernels overlap and the profiler misses some.
        options |= NEVER | self.classic_settings() | {"cuda_graph": False}
        yield "wrn-28-2 profile", self.measure("profile", **options)

    def fast_recipe(self):
        """Trains `cifar10_fast` through the command, on the real images."""
        run = next(self.folders)
        settings = {"dataset": self.cifar10} | ({} if self.on_cpu else FAST_ON_A_GPU)
        command = race.trainer("cifar10_fast", run, settings)
        start = time.perf_counter()
        subprocess.run(command.arguments, env=os.environ | race.ENVIRONMENT, check=True)
        figures = {"seconds in all": time.perf_counter() - start}
        lines = [json.loads(line) for line in command.log.read_text().splitlines()]
        figures["seconds of training"] = sum(
            (line["step"] - before["step"]) / line["steps_per_second"]
            for before, line in itertools.pairwise([{"step": 0}, *lines])
        )
        for line in (line for line in lines if "top1" in line):
            figures[f"top1 at step {line['step']}"] = f"{line['top1']:.2f}"
        yield "cifar10_fast", figures

    def classic_settings(self):
        return {
            "dataset": f"npz:{data.arrays(self.scratch, 32)}",
            "batch_size": NETWORKS["wrn-28-2"][2 if self.on_cpu else 1],
        }

    def floor(self, model, side, with_gradient, without):
        """The time of direct convolutions at peak rate, or of moving their results."""
        cost = self.measure("forward_cost", model=model, image_size=side)
        passes = 3 * with_gradient + without
        moved = 2 * passes * cost["values"] * self.hardware["value_bytes"]
        return max(
            passes * cost["flops"] / self.hardware["flops"],
            moved / self.hardware["bandwidth"],
        )

    def race(self, commands, **options):
        if not self.peer_python:
            commands = {"ours": commands["ours"]}
        try:
            timings = race.race(commands, self.turns, **options)
        except RuntimeError as error:
            return failure(error)
        return {name: timing._asdict() for name, timing in timings.items()}

    def trainer(self, config, **settings):
        return race.trainer(config, next(self.folders), NEVER | settings)

    def task(self, module, name, **options):
        log = next(self.folders) / "log.jsonl"
        python = sys.executable if module == "ours" else self.peer_python
        arguments = [f"benchmarks.{module}", name, str(log), json.dumps(options)]
        return race.Command([python, "-m", *arguments], log)

    def measure(self, name, **options):
        folder = next(self.folders)
        folder.mkdir()
        output = subprocess.check_output(
            [sys.executable, "-m", "benchmarks.measures", name, json.dumps(options)],
            cwd=folder,
            env=os.environ | race.ENVIRONMENT,
        )
        return json.loads(output.splitlines()[-1])
