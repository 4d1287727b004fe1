"""Runs a function on several ranks, which are forked so that they need not import PyTorch."""

import contextlib
import io
import multiprocessing
import tempfile
import threading
import time
import traceback
from datetime import timedelta
from unittest import mock

import torch
import torch.distributed as dist

from pipeshard.distributed import cuda, group, meeting, nccl

DEADLINE_SECONDS = 120


def on_ranks(size, function, backend="pipeshard", seconds=60, prepare=None, absent=()):
    """Gives what each rank returns. One that ends without an answer gives None."""
    context = multiprocessing.get_context("fork")
    pipes = {rank: context.Pipe(duplex=False) for rank in range(size) if rank not in absent}

    def run(rank, store):
        try:
            if prepare:
                prepare(rank)
            timeout = timedelta(seconds=seconds)
            dist.init_process_group(backend, store, timeout, size, rank)
            answer = function(rank), None
            if dist.is_initialized():
                dist.destroy_process_group()
        except Exception:
            answer = None, f"on rank {rank}: {traceback.format_exc()}"
        saved = io.BytesIO()
        torch.save(answer, saved)
        pipes[rank][1].send_bytes(saved.getvalue())

    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        for rank, (_, sender) in pipes.items():
            process = context.Process(target=run, args=(rank, f"file://{folder}/store"))
            process.start()
            sender.close()
            stack.callback(process.join)
            stack.callback(process.kill)
        answers = [answer_from(receiver) for receiver, _ in pipes.values()]
    if errors := [error for _, error in answers if error]:
        raise AssertionError("\n".join(errors))
    return [result for result, _ in answers]


def answer_from(receiver):
    if not receiver.poll(DEADLINE_SECONDS):
        return None, "a rank hangs"
    try:
        return torch.load(io.BytesIO(receiver.recv_bytes()), weights_only=False)
    except EOFError:
        return None, None


def error_of(function, *arguments, **named):
    try:
        function(*arguments, **named)
    except (RuntimeError, ValueError) as error:
        return str(error)
    return "no error"


class PretendedGpu:
    """Makes a rank take its tensors for a GPU's. Streams run at once, and we stand in for NCCL."""

    def __init__(self, has_tensors=True):
        self.calls = []  # Of NCCL.
        self._inside = threading.local()
        for target, name, value in [
            (torch.cuda, "device_count", lambda: 1),
            *((torch.cuda, n, mock.MagicMock()) for n in ("Stream", "stream", "current_stream")),
            (torch.cuda, "device", mock.MagicMock()),
            (cuda, "is_on_gpu", lambda _: has_tensors and not vars(self._inside)),
            (cuda, "pinned_like", lambda tensor: torch.empty(tensor.shape, dtype=tensor.dtype)),
            (cuda, "make_stream_wait", self._wait_for),
            (nccl, "create_backend", self._connect),
        ]:
            mock.patch.object(target, name, value).start()

    @staticmethod
    def _wait_for(flag):
        while not flag.item():
            time.sleep(1e-4)

    def _connect(self, store, rank, size, timeout):
        own = meeting.Process("a GPU", "here", has_gpu=False)
        self._group = group.Group(meeting.Meeting(store, rank, size, timeout), own, store)
        return self

    def __getattr__(self, name):
        def call(*arguments):
            self.calls.append(name)
            self._inside.nccl = True
            try:
                return getattr(self._group, name)(*arguments)
            finally:
                del self._inside.nccl

        return call
