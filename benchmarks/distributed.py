#!/usr/bin/env python3
"""Times torch.distributed on Pipeshard and on Gloo, in turn, with two ranks on two cores.

Run it with a Python that has the package. All traffic stays on the loopback interface. The exit
status is 1 if a target is missed.
"""

import argparse
import dataclasses
import functools
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from collectives import CORES, Comparison
from measure import PEERS

import pipeshard.distributed  # noqa: F401

sys.path.append(str(PEERS))
from workloads import WORKLOADS, build, loss_of  # noqa: E402

SIZES = {8: "8 B", 1 << 10: "1 KiB", 64 << 10: "64 KiB", 1 << 20: "1 MiB", 64 << 20: "64 MiB"}
TARGETS = {8: 5, 64 << 20: 2}
ROWS = 2  # One for each rank.
Step = Callable[[], object]


def collective(name: str, size: int, group: dist.ProcessGroup) -> Step:
    """The size is that of the whole."""
    whole, part = torch.zeros(size // 4), torch.zeros(size // 4 // CORES)
    if name == "all-gather":
        return lambda: dist.all_gather_into_tensor(whole, part, group)
    if name == "reduce-scatter":
        return lambda: dist.reduce_scatter_tensor(part, whole, group=group)
    return lambda: dist.all_reduce(whole, group=group)


def training(name: str, group: dist.ProcessGroup) -> Step:
    from torch.distributed.fsdp import fully_shard

    model, x, y = build(dataclasses.replace(WORKLOADS["gpt"], batch=ROWS))
    x, y = (each.chunk(CORES)[group.rank()] for each in (x, y))
    if name == "DDP":
        model = torch.nn.parallel.DistributedDataParallel(
            model, process_group=group, gradient_as_bucket_view=True
        )
    else:
        mesh = dist.DeviceMesh.from_group(group, "cpu")
        for module in (*model, model):
            fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step() -> None:
        optimizer.zero_grad()
        loss_of(model(x), y).backward()
        optimizer.step()

    return step


def microseconds(step: Step, count: int) -> float:
    dist.barrier()
    times = []
    for _ in range(count):
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return 1e6 * statistics.median(times)


def measure(rank: int, store: str, rounds: int) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("pipeshard", f"file://{store}", rank=rank, world_size=CORES)
    groups = dist.group.WORLD, dist.new_group(backend="gloo")
    contests = [
        (
            Comparison(f"{name}, {label}", TARGETS.get(size, 1)),
            functools.partial(collective, name, size),
            7 if size > 1 << 20 else 200,
        )
        for name in ("all-reduce", "all-gather", "reduce-scatter")
        for size, label in SIZES.items()
    ]
    contests += [
        (Comparison(f"A step of {name}", 1.1), functools.partial(training, name), 7)
        for name in ("DDP", "FSDP2")
    ]
    for comparison, prepare, count in contests:
        ours, theirs = (prepare(group) for group in groups)
        for _ in range(rounds):
            comparison.add(microseconds(ours, count), microseconds(theirs, count))
        if rank == 0:
            print(comparison, flush=True)
    dist.destroy_process_group()
    if rank == 0 and not all(comparison.is_met() for comparison, _, _ in contests):
        sys.exit(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        try:
            torch.multiprocessing.spawn(measure, (f"{folder}/store", rounds), nprocs=CORES)
        except torch.multiprocessing.ProcessExitedException:
            sys.exit(1)


if __name__ == "__main__":
    main()
