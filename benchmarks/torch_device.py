"""Where the PyTorch peers run, and in which precision they are fastest there."""

import os

import torch

CORES = len(os.sched_getaffinity(0))
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# A CPU without the instructions emulates bfloat16, many times more slowly.
HAS_BFLOAT16 = DEVICE == "cuda" or bool(torch.cpu.get_capabilities().get("avx512_bf16"))
