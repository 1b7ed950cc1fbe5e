"""The strongest peer on a GPU: USB's network in a step written for speed alone.

It uses bfloat16, channels-last, `torch.compile`, fused SGD and one CUDA graph for the
whole step. Its batch is already on the device and is never augmented, so no input
pipeline could make it faster.
"""

import numpy as np
import torch
import torch.nn.functional as F

from benchmarks import contestant, usb


def create_step(model, batch_size, unlabeled_ratio, data, mode):
    """Returns a function that takes one FixMatch step and returns the loss."""
    network = usb.find_network(usb.import_usb(), model)(num_classes=10)
    network.to(usb.DEVICE, memory_format=torch.channels_last)
    weights = list(network.parameters())
    averages = [weight.detach().clone() for weight in weights]
    groups = [
        {"params": [x for x in weights if x.ndim > 1], "weight_decay": 5e-4},
        {"params": [x for x in weights if x.ndim == 1]},
    ]
    optimizer = torch.optim.SGD(groups, 0.03, 0.9, nesterov=True, fused=True)

    arrays = np.load(data)
    rows = np.arange(batch_size * (1 + unlabeled_ratio)) % len(arrays["train_labels"])
    images = torch.tensor(arrays["train_images"][rows], device=usb.DEVICE)
    labels = torch.tensor(arrays["train_labels"][rows[:batch_size]], device=usb.DEVICE)

    def logits(images):
        with torch.autocast(usb.DEVICE, torch.bfloat16, cache_enabled=False):
            return network((images.permute(0, 3, 1, 2) - 127.5) / 64)["logits"].float()

    @torch.compile(mode=mode, dynamic=False)
    def compute_loss(images, weak_images, labels):
        with torch.no_grad():
            confidence, pseudo_labels = logits(weak_images).softmax(-1).max(-1)
        labeled, strong = logits(images).split([len(labels), len(weak_images)])
        costs = F.cross_entropy(strong, pseudo_labels, reduction="none")
        return F.cross_entropy(labeled, labels) + (costs * (confidence >= 0.95)).mean()

    weak_images = images[batch_size:].flip(2)

    def step():
        optimizer.zero_grad()
        loss = compute_loss(images, weak_images, labels)
        loss.backward()
        optimizer.step()
        with torch.no_grad():
            torch._foreach_lerp_(averages, weights, 0.001)
        return loss.detach()

    return step


def train(mode="max-autotune-no-cudagraphs", **options):
    torch.backends.cudnn.benchmark = True
    step = create_step(mode=mode, **options)
    # A capture needs its warm-up on a stream other than the default one.
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            step()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        loss = step()
    while True:
        for _ in range(32):
            graph.replay()
            yield usb.peak_memory
        # Reading the loss also keeps the host from running far ahead of the device.
        assert loss.isfinite()


if __name__ == "__main__":
    contestant.main({"train": train})
