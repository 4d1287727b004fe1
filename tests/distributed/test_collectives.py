"""The calls of a process group."""

import gc
import os
import tempfile
import time
import unittest
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import torch.distributed as dist
from operations import BIT_OPS, INTEGERS, Operations, same
from ranks import PretendedGpu, error_of, on_ranks
from torch.distributed.tensor import distribute_tensor


def run_all(_):
    Operations().run_all()


def wait_for(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


class CollectivesTest(unittest.TestCase):
    def test_every_call(self):
        for size in (1, 2, 3, 4):
            with self.subTest(size=size):
                on_ranks(size, run_all)

    def test_bits_and_sparse_tensors(self):
        def run(rank):
            Operations().ops_and_types(BIT_OPS, [*INTEGERS, torch.int16])
            sparse = torch.eye(3)[: rank + 1].sum(0).to_sparse()
            dist.all_reduce(sparse)
            return sparse.to_dense().tolist()

        self.assertEqual(on_ranks(3, run), [[3, 2, 1]] * 3)

    def test_subgroups_and_objects(self):
        def run(rank):
            odd = dist.new_group([1, 3])
            if rank % 2:
                Operations(group=odd).run_all()
                dist.destroy_process_group(odd)
            gathered, scattered = [None] * 4, [None]
            dist.all_gather_object(gathered, "x" * rank)
            dist.scatter_object_list(scattered, [{"to": r} for r in range(4)], src=2)
            if rank < 2:
                (dist.recv_object_list if rank else dist.send_object_list)(scattered, 1 - rank)
            return gathered, scattered[0]["to"]

        texts = ["", "x", "xx", "xxx"]
        self.assertEqual(on_ranks(4, run), [(texts, 0), (texts, 0), (texts, 2), (texts, 3)])

    def test_a_receive_from_any_rank_names_it_and_lets_others_leave(self):
        def run(rank):
            if rank:
                time.sleep(0.3 * rank)
                return dist.send(torch.full((9000,), rank), 0)
            tensor = torch.zeros(9000, dtype=torch.int64)
            return sorted((dist.recv(tensor), int(tensor[-1])) for _ in range(2))

        self.assertEqual(on_ranks(3, run)[0], [(1, 1), (2, 2)])

    def test_calls_return_at_once_and_move_without_the_caller(self):
        def run(rank):
            tensor, letter = torch.ones(5_000_000), torch.full((2_000_000,), float(rank))
            if rank:
                wait_for((folder / "called").exists)
                dist.all_reduce(tensor)
                dist.recv(letter, 0)
                (folder / "done").touch()
                return letter[-1].item()
            work = dist.all_reduce(tensor, async_op=True)
            dist.isend(letter, 1)
            was_completed = work.is_completed()
            (folder / "called").touch()
            wait_for((folder / "done").exists)
            return was_completed, work.get_future().wait()[0][-1].item(), work.is_completed()

        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            self.assertEqual(on_ranks(2, run), [(False, 2, True), 0])

    def test_work_keeps_its_tensors_until_it_ends(self):
        def run(rank):
            time.sleep(0.2 * rank)
            tensor, strided = torch.ones(1_000_000), torch.ones(4, 2)[:, 0]
            alive = weakref.ref(tensor)
            dist.all_reduce(tensor, async_op=True)
            del tensor
            gc.collect()
            was_kept = rank == 1 or alive() is not None
            dist.all_reduce(strided, async_op=True)
            dist.barrier()
            return was_kept, alive() is None, strided.tolist()

        self.assertEqual(on_ranks(2, run), [(True, True, [2] * 4)] * 2)

    def test_a_callback_may_wait_for_another_future(self):
        def run(rank):
            def total(tensor):
                time.sleep(0.1 * rank)
                return dist.all_reduce(tensor, async_op=True).get_future()

            return total(torch.ones(1)).then(lambda f: total(f.value()[0]).wait()[0].item()).wait()

        self.assertEqual(on_ranks(2, run), [4, 4])

    def test_threads_share_a_group(self):
        def run(rank):
            def exchange(tag):
                tensor = torch.full((5000 * tag + 1,), tag)
                for _ in range(50):
                    dist.send(tensor, 1, tag=tag) if rank == 0 else dist.recv(tensor, 0, tag=tag)
                    tensor += 1
                return tensor[-1].item()

            with ThreadPoolExecutor(3) as pool:
                results = pool.map(exchange, range(3))
                for _ in range(50):
                    Operations().reductions(1000)
                return list(results)

        self.assertEqual(on_ranks(2, run), [[50, 51, 52]] * 2)

    def test_a_store_may_hold_an_earlier_group(self):
        def run(rank):
            dist.destroy_process_group()
            store = dist.FileStore(os.path.join(folder, "kept"), -1)
            for late in (0, 1, 0):
                time.sleep(0.1 * (rank == late))
                dist.init_process_group("pipeshard", store=store, rank=rank, world_size=2)
                Operations().reductions(3)
                dist.destroy_process_group()

        with tempfile.TemporaryDirectory() as folder:
            on_ranks(2, run)

    def test_bad_arguments_are_refused_and_issue_nothing(self):
        def run(_):
            x = torch.ones(4)
            errors = {
                "cannot combine the bits": error_of(dist.all_reduce, x, dist.ReduceOp.BXOR),
                "has 4 elements and needs 8": error_of(dist.all_gather_into_tensor, x, x + 1),
                "3 tensors for 2 ranks": error_of(dist.all_gather, [x, x, x], x),
                "cannot share the rows": error_of(dist.all_to_all_single, x[:3], x[:3]),
                "both": error_of(dist.reduce_scatter_tensor, x[:2].double(), x),
                "no rank 2": error_of(dist.group.WORLD.send, [x], 2, 0),
                "expanded tensor": error_of(dist.all_reduce, x[:1].expand(4)),
                "DTensor, which has no memory": error_of(
                    dist.all_reduce, distribute_tensor(x, dist.init_device_mesh("cpu", (2,)))
                ),
                "on meta": error_of(dist.all_reduce, x.to("meta")),
                "cannot reduce": error_of(dist.all_reduce, x.to(torch.float8_e5m2)),
            }
            dist.all_reduce(x)
            same(x, torch.full((4,), 2.0))
            return errors

        for expected, error in on_ranks(2, run)[0].items():
            self.assertIn(expected, error)


class PretendedGpuTest(unittest.TestCase):
    def check(self, size, gpus, has_tensors=True):
        """Gives the names of each rank's calls of NCCL."""
        pretended = []

        def prepare(rank):
            pretended.extend([PretendedGpu(has_tensors)] if rank in gpus else [])

        def run(_):
            Operations().run_all()
            return {name for gpu in pretended for name in gpu.calls}

        return on_ranks(size, run, prepare=prepare)

    def test_all_ranks_have_gpus(self):
        expected = {"allreduce", "reduce", "broadcast", "allgather", "_allgather_base", "gather"}
        expected |= {"reduce_scatter", "_reduce_scatter_base", "scatter", "alltoall"}
        self.assertEqual(self.check(2, {0, 1}), [expected] * 2)

    def test_some_have(self):
        among_gpus = {"reduce", "broadcast", "alltoall"}
        self.assertEqual(self.check(4, {1, 3}), [set(), among_gpus] * 2)
        self.assertEqual(self.check(2, {0}), [set(), set()])

    def test_their_tensors_may_be_on_the_host(self):
        self.assertEqual(self.check(3, {0, 2}, has_tensors=False), [set()] * 3)


if __name__ == "__main__":
    unittest.main()
