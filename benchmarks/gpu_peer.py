"""Prints the seconds of each step of a GPT under bf16 autocast as JSON, or null without a GPU.

torch_gpu_peer.py WIDTH LAYERS HEADS LENGTH VOCAB BATCH STEPS
"""

import json
import sys
import time

import torch
from workloads import Gpt, build, loss_of


def time_steps(workload: Gpt, steps: int, device: str) -> list[float]:
    model, x, y = build(workload)
    model[-1][1].weight = model[0].tokens.weight  # Pipeshard's GPT ties them too.
    model.to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)
    seconds = []
    for _ in range(steps):
        start = time.perf_counter()
        optimizer.zero_grad()
        with torch.autocast(device, torch.bfloat16):
            loss = loss_of(model(x.to(device)), y.to(device))
        loss.backward()
        optimizer.step()
        loss.item()  # It waits for the whole step.
        seconds.append(time.perf_counter() - start)
    return seconds


if __name__ == "__main__":
    width, layers, heads, length, vocab, batch, count = map(int, sys.argv[1:])
    sizes = Gpt(width, layers, heads, length, vocab, batch, microbatches=1)
    print(json.dumps(time_steps(sizes, count, "cuda") if torch.cuda.is_available() else None))
