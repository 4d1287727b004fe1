"""PyTorch's own parallelisms on this back end, against the same training in one process."""

import tempfile
import time
import unittest

import torch
import torch._dynamo  # Optimizers import it, which the ranks need not each repeat.
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from ranks import on_ranks
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing import assert_close

ROWS = 24


def build(seed=0):
    torch.manual_seed(seed)
    blocks = [nn.Sequential(nn.Linear(10, 36), nn.GELU(), nn.Linear(36, 10)) for _ in range(4)]
    return nn.Sequential(*blocks)


def train(model, step):
    optimizer = torch.optim.SGD(model.parameters(), 0.3, momentum=0.9)
    for seed in range(3):
        x, y = torch.randn(2, ROWS, 10, generator=torch.Generator().manual_seed(seed))
        optimizer.zero_grad()
        step(x, y)
        optimizer.step()


def train_on_share(model, rank=0, size=1):
    train(model, lambda x, y: F.mse_loss(model(x[rank::size]), y[rank::size]).backward())


def weights_of(model):
    return {
        name: value.full_tensor() if hasattr(value, "full_tensor") else value
        for name, value in model.state_dict().items()
    }


def shard(model, mesh):
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    return model


def split_tensors(model, mesh):
    for block in model:
        parallelize_module(block, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    return model


class UsersTest(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        def alone(_):
            train_on_share(model := build())
            return weights_of(model)

        (cls.expected,) = on_ranks(1, alone, backend="gloo")

    def check(self, size, run):
        for weights in on_ranks(size, run):
            assert_close(weights, self.expected)

    def test_ddp(self):
        def run(rank):
            model = build(seed=rank)
            parallel = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.002)
            train_on_share(parallel, rank, dist.get_world_size())
            return weights_of(model)

        for size in (2, 3):
            self.check(size, run)

    def test_compiled_ddp(self):
        def run(rank):
            time.sleep(0.1 * rank)
            parallel = nn.parallel.DistributedDataParallel(model := build())
            train_on_share(torch.compile(parallel, backend="eager"), rank, 2)
            return weights_of(model)

        self.check(2, run)

    def test_the_all_to_all_that_dtensor_takes_on_gpus(self):
        def run(rank):
            rows = torch.arange(16.0).view(4, 4).chunk(2)[rank]
            return torch.ops._dtensor.shard_dim_alltoall(rows, 0, 1, dist.group.WORLD.group_name)

        assert_close(torch.cat(on_ranks(2, run), 1), torch.arange(16.0).view(4, 4))

    def test_fsdp2(self):
        def run(rank):
            train_on_share(model := shard(build(), init_device_mesh("cpu", (3,))), rank, 3)
            return weights_of(model)

        self.check(3, run)

    def test_tensor_parallelism_with_fsdp2(self):
        def run(rank):
            mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
            model = shard(split_tensors(build(), mesh["tensor"]), mesh["data"])
            train_on_share(model, rank // 2, 2)
            return weights_of(model)

        self.check(4, run)

    def test_dtensor_changes_uneven_shards(self):
        def run(rank):
            whole = torch.arange(35.0).view(5, 7) * (rank == 0)
            rows = distribute_tensor(whole, init_device_mesh("cpu", (3,)), [Shard(0)])
            return rows.redistribute(placements=[Shard(1)]).full_tensor()

        assert_close(on_ranks(3, run), [torch.arange(35.0).view(5, 7)] * 3)

    def test_1f1b(self):
        def run(rank):
            block = build()[rank]
            stage = PipelineStage(block, rank, 4, torch.device("cpu"))
            schedule = Schedule1F1B(stage, 6, F.mse_loss)
            train(block, lambda x, y: schedule.step(*[x] * (rank == 0), target=y))
            return {f"{rank}.{name}": value for name, value in block.state_dict().items()}

        stages = on_ranks(4, run)
        assert_close({name: each[name] for each in stages for name in each}, self.expected)

    def test_a_checkpoint_loads_on_other_ranks(self):
        def save(rank):
            train_on_share(model := shard(build(), init_device_mesh("cpu", (3,))), rank, 3)
            dcp.async_save(get_model_state_dict(model), checkpoint_id=folder).result()

        def load(_):
            model = split_tensors(build(seed=1), init_device_mesh("cpu", (2,)))
            dcp.load(state := get_model_state_dict(model), checkpoint_id=folder)
            set_model_state_dict(model, state)
            return weights_of(model)

        with tempfile.TemporaryDirectory() as folder:
            on_ranks(3, save)
            self.check(2, load)


if __name__ == "__main__":
    unittest.main()
