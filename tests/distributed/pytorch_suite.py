#!/usr/bin/env python3
"""Runs PyTorch's own tests of a back end, from the installed package, on four ranks.

Ours takes Gloo's place, also in the tests that Gloo skips. Exits with 1 if any fails.
"""

import argparse
import collections
import fnmatch
import functools
import os
import sys
import tempfile
import unittest
from unittest import mock

import torch._dynamo  # noqa: F401  The ranks need not each import it.
import torch.distributed as dist
from ranks import on_ranks

SIZE = 4
LEFT_OUT = {
    "test_all_to_all*_cuda*": "needs GPUs",
    "test_batch_isend_irecv_*_err": "needs GPUs",
    "test_SyncBatchNorm_process_group": "needs torchvision",
    "test_get_backend": "expects Gloo's name",
    "test_monitored_barrier_gloo*": "is only for Gloo",
}


def as_ours(function):
    @functools.wraps(function)
    def call(*arguments, **named):
        def renamed(value):
            return "pipeshard" if isinstance(value, str) and value == "gloo" else value

        return function(*map(renamed, arguments), **{k: renamed(v) for k, v in named.items()})

    return call


def run_test(suite, name):
    from torch.testing._internal.common_distributed import TEST_SKIPS
    from torch.testing._internal.distributed import distributed_test

    def run(rank):
        case = suite(name)
        case.rank, case.file_name = rank, f"{folder}/store"
        for function in ("init_process_group", "new_group"):
            mock.patch.object(dist, function, as_ours(getattr(dist, function))).start()
        try:
            getattr(suite, name)(case)
        except unittest.SkipTest:
            return "skipped"
        except SystemExit as exit:
            assert exit.code in [skip.exit_code for skip in TEST_SKIPS.values()]
            return "skipped"
        case._barrier(wait_for=SIZE, timeout=60)
        return "passed"

    with tempfile.TemporaryDirectory() as folder:
        os.environ["TEMP_DIR"] = folder
        distributed_test.INIT_METHOD = f"file://{folder}/later"
        for part in ("barrier", "test_dir"):
            os.mkdir(f"{folder}/{part}")
        try:
            (outcome,) = set(on_ranks(SIZE, run, seconds=20))
        except (AssertionError, ValueError) as error:
            print(f"{name}: {error}", file=sys.stderr)
            return "failed"
    return outcome or "failed"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="of the tests' names")
    args = parser.parse_args()
    os.environ |= {"BACKEND": "gloo", "WORLD_SIZE": str(SIZE), "GLOO_SOCKET_IFNAME": "lo"}
    from torch.testing._internal.distributed import distributed_test as theirs

    class Suite(theirs.TestDistBackend, theirs.DistributedTest._DistTestBase):
        pass

    counts = collections.Counter()
    for name in unittest.defaultTestLoader.getTestCaseNames(Suite):
        if not any(fnmatch.fnmatch(name, pattern) for pattern in args.patterns):
            continue
        reasons = [why for pattern, why in LEFT_OUT.items() if fnmatch.fnmatch(name, pattern)]
        outcome = reasons[0] if reasons else run_test(Suite, name)
        counts["left out" if reasons else outcome] += 1
        print(name, outcome, flush=True)
    print(", ".join(f"{count} {outcome}" for outcome, count in sorted(counts.items())))
    return int(counts["failed"] > 0 or counts["passed"] == 0)


if __name__ == "__main__":
    sys.exit(main())
