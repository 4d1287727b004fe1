"""Ranks that disagree, die or stay away."""

import os
import signal
import unittest
from datetime import timedelta

import torch
import torch.distributed as dist
from ranks import PretendedGpu, error_of, on_ranks


def sum_of(count=4, dtype=torch.float32, op=dist.ReduceOp.SUM):
    return lambda: dist.all_reduce(torch.ones(count, dtype=dtype), op)


class FaultsTest(unittest.TestCase):
    def assert_all_say(self, errors, *phrases):
        for error in errors:
            for phrase in phrases:
                self.assertIn(phrase, error)

    def test_a_disagreement_names_both_calls(self):
        for other, text in [
            (sum_of(count=5), "all-reduce (sum) of 5 float32"),
            (sum_of(dtype=torch.int32), "all-reduce (sum) of 4 int32"),
            (sum_of(op=dist.ReduceOp.MAX), "all-reduce (max) of 4 float32"),
            (lambda: dist.all_gather(list(torch.ones(3, 4)), torch.ones(4)), "all-gather of 4"),
        ]:
            errors = on_ranks(3, lambda rank, odd=other: error_of(odd if rank == 1 else sum_of()))
            self.assert_all_say(errors, "rank 1 (process", text, "all-reduce (sum) of 4 float32")

    def test_a_letter_of_another_size(self):
        def run(rank):
            return error_of(dist.recv if rank else dist.send, torch.ones(9000 + rank), 1 - rank)

        self.assert_all_say(on_ranks(2, run), "receive of 9001 float32", "send of 9000 float32")

    def test_gpus_that_disagree(self):
        def run(rank):
            return error_of(lambda: [sum_of(4 + rank // 2)(), dist.barrier()])

        for gpus in ({0, 1, 2}, {0, 1}):
            errors = on_ranks(
                3, run, prepare=lambda rank, gpus=gpus: rank in gpus and PretendedGpu()
            )
            self.assert_all_say(errors, "of 4 float32", "of 5 float32")
        errors = on_ranks(2, lambda _: error_of(sum_of()), prepare=lambda r: PretendedGpu(r == 0))
        self.assert_all_say(errors, "of 4 float32 on a GPU")

    def test_a_dead_rank_is_named(self):
        def run(rank):
            if rank == 2:
                os.kill(os.getpid(), signal.SIGKILL)
            future = dist.all_reduce(torch.ones(1_000_000), async_op=True).get_future()
            return error_of(future.wait), error_of(dist.recv, torch.ones(1), 1 - rank)

        for errors in on_ranks(3, run)[:2]:
            self.assert_all_say(errors, "rank 2 (process", "is lost")

    def test_a_rank_that_does_not_call_is_named(self):
        def run(rank):
            pair = dist.new_group([0, 2], timeout=timedelta(seconds=4))
            errors = None
            if rank == 0:
                work = dist.barrier(pair, async_op=True)
                errors = error_of(work.wait, timedelta(seconds=0.2)), error_of(work.wait)
            dist.barrier()
            return errors

        early, final = on_ranks(3, run)[0]
        self.assert_all_say([early, final], "barrier waits for rank 1 (global rank 2, process")
        self.assertIn("timed out after 0.2 s", early)
        self.assertIn("nothing moved for 4", final)

    def test_a_rank_that_never_comes_is_named(self):
        for absent in (0, 2):
            with self.assertRaises(AssertionError) as raised:
                on_ranks(3, print, seconds=3, absent={absent})
            self.assertEqual(str(raised.exception).count(f": rank {absent} did not come in 3 s"), 2)

    def test_ctrl_c_ends_a_wait_and_unfinished_work_does_not_hold_the_exit(self):
        def run(rank):
            if rank:
                return error_of(dist.recv, torch.ones(1), 0)
            signal.signal(signal.SIGALRM, signal.default_int_handler)
            signal.setitimer(signal.ITIMER_REAL, 0.2)
            with self.assertRaises(KeyboardInterrupt):
                dist.barrier()

        self.assert_all_say(on_ranks(2, run, seconds=3000)[1:], "rank 0", "unfinished work")

    def test_ddp_gets_an_error_and_no_gradient(self):
        def run(rank):
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
            loss = model(torch.ones(2)).sum()
            return error_of(dist.barrier if rank else loss.backward)

        self.assert_all_say(on_ranks(2, run), "the ranks disagree")


if __name__ == "__main__":
    unittest.main()
