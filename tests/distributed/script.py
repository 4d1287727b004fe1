"""A user's script. It prints its trained weights' sum, and leaves without destroying its group."""

import atexit
import sys

import torch
import torch.distributed as dist

import pipeshard.distributed  # noqa: F401

atexit.register(dist.barrier)
dist.init_process_group("pipeshard")
torch.manual_seed(dist.get_rank())
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(500, 500))
model(torch.randn(4, 500)).square().mean().backward()
total = sum(float(weight.detach().sum() + weight.grad.sum()) for weight in model.parameters())
sys.stdout.write(f"{total!r}\n")
if sys.argv[1:] == ["unfinished"]:
    dist.irecv(torch.ones(1), (dist.get_rank() + 1) % dist.get_world_size()).get_future()
