#!/usr/bin/env python3
"""Checks every call on real GPUs: among them, and between them and a rank that has none."""

import os
import subprocess
import sys

from operations import Operations
from ranks import on_ranks


def check(devices):
    """Each rank gets one of those, which is empty for the CPU."""

    def prepare(rank):
        os.environ["CUDA_VISIBLE_DEVICES"] = devices[rank]

    def run(rank):
        Operations("cuda" if devices[rank] else "cpu").run_all()

    on_ranks(len(devices), run, prepare=prepare)
    print("ok", [device or "cpu" for device in devices], flush=True)


if __name__ == "__main__":
    # CUDA must not start in a process that forks.
    counting = [sys.executable, "-c", "import torch; print(torch.cuda.device_count())"]
    count = int(subprocess.check_output(counting))
    if count == 0:
        sys.exit("PyTorch finds no GPU")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")[: min(count, 2)]
    for ranks in (visible, ["", *visible]):
        check(ranks)
