"""USB's FreeMatch, tuned, with its network and schedule sized for some minutes."""

import copy
import json
import math
import sys
import time
from pathlib import Path

import numpy as np
import torch

from benchmarks import usb

EVALUATIONS = 6
RECIPE = {
    "algorithm": "freematch",
    "model": "wrn-10-2",
    "image_size": 32,
    "batch_size": 32,
    "unlabeled_ratio": 3,
    "lr": 0.1,
    "weight_decay": 1e-3,
    # USB's averages span 1,000 steps, a quarter of such a run on a CPU.
    "ema_m": 0.99,
    "ema_p": 0.99,
    "use_quantile": False,
    "clip_thresh": False,
    "ent_loss_ratio": 0.01,
}


def train(log, data, labeled, minutes, **changes):
    """Trains for `minutes`, and logs the EMA model's test accuracy now and then."""
    algorithm = usb.create_algorithm(
        data=data,
        labeled=np.load(labeled),
        workers=max(usb.CORES // 2, 1),
        **RECIPE | changes,
    )
    for module in algorithm.model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 0.01
    averages, algorithm.scheduler = usb.tune(algorithm), None
    clock = {"start": time.perf_counter(), "evaluations": 0}

    def after_step(_):
        progress = (time.perf_counter() - clock["start"]) / (60 * minutes)
        for group in algorithm.optimizer.param_groups:
            group["lr"] = algorithm.args.lr * math.cos(math.pi / 2 * min(progress, 1))
        if progress * EVALUATIONS >= clock["evaluations"] + 1:
            paused = time.perf_counter()
            line = {"step": algorithm.it + 1, "top1": score(algorithm, averages)}
            with log.open("a") as file:
                print(json.dumps(line), file=file)
            clock["start"] += time.perf_counter() - paused
            clock["evaluations"] += 1
        if progress >= 1:
            sys.exit()

    usb.after_each_step(algorithm, after_step)
    algorithm.train()


@torch.no_grad()
def score(algorithm, averages):
    """Scores the EMA weights, with batch statistics measured for them as ours are."""
    model = copy.deepcopy(algorithm.model)
    torch._foreach_copy_([weight.data for weight in model.parameters()], averages)
    pool = algorithm.dataset_dict["train_ulb"]
    images = torch.stack([pool[i]["x_ulb_w"] for i in range(0, len(pool), 50)])
    with algorithm.amp_cm():
        torch.optim.swa_utils.update_bn(images.to(usb.DEVICE).split(256), model)
        model.eval()
        hits = [
            model(x["x_lb"].to(usb.DEVICE))["logits"].argmax(-1).cpu() == x["y_lb"]
            for x in algorithm.loader_dict["eval"]
        ]
    return 100 * torch.cat(hits).float().mean().item()


if __name__ == "__main__":
    train(Path(sys.argv[2]), **json.loads(sys.argv[3]))
