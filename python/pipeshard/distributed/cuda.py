"""Work on CUDA tensors, for which streams wait and the host does not."""

import ctypes
import functools
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from pipeshard.distributed.calls import Call, Staging
from pipeshard.distributed.work import HostWork, Ledger, Work, not_compiled

POLL_SECONDS = 5e-5


def is_on_gpu(tensor: Tensor) -> bool:
    return bool(tensor.is_cuda)


def pinned_like(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)


@functools.cache
def driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def make_stream_wait(flag: Tensor) -> None:
    """The current stream goes on once that pinned int32 is 1."""
    stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
    at_least = 0  # CU_STREAM_WAIT_VALUE_GEQ
    if error := driver().cuStreamWaitValue32_v2(
        stream, ctypes.c_uint64(flag.data_ptr()), 1, at_least
    ):
        raise RuntimeError(f"cuStreamWaitValue32 failed with error {error}")


class Crossing:
    """Pinned copies of a GPU's tensors, which a thread of the host exchanges.

    That thread makes no call of CUDA, and all that it needs of the GPU is enqueued before anything
    waits for it. So a blocked stream can never hold it up.
    """

    def __init__(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        self._targets = outputs
        self.inputs = [pinned_like(t).copy_(t.detach(), non_blocking=True) for t in inputs]
        self.outputs = [pinned_like(tensor) for tensor in outputs]
        self._ones = torch.ones(2, dtype=torch.int32, device=[*inputs, *outputs][0].device)
        self._flags = pinned_like(self._ones).zero_()  # The inputs are here, and the outputs.
        self._mark()

    def await_inputs(self, is_given_up: Callable[[], bool]) -> None:
        while not self._flags.numpy()[0]:
            if is_given_up():
                raise RuntimeError("the process group ended before the GPU's data was ready")
            time.sleep(POLL_SECONDS)

    def release(self, has_failed: bool) -> None:
        """After a failure, floats become NaN, since the stream must go on."""
        for output in self.outputs if has_failed else ():
            output.view(-1).view(torch.uint8).fill_(255)
        self._flags.numpy()[1] = 1

    def fetch_outputs(self) -> None:
        """On the current stream, once they are released."""
        make_stream_wait(self._flags[1:])
        self._mark()  # PyTorch then keeps the flags until this stream has passed.
        for target, output in zip(self._targets, self.outputs, strict=True):
            target.detach().copy_(output, non_blocking=True)

    def _mark(self) -> None:
        self._flags[:1].copy_(self._ones[:1], non_blocking=True)


@not_compiled
class StreamWork(Work):
    """`enqueue` runs once, when it is first needed, and gives the event of the work's end.

    `on_host` has its errors, and `kept` the tensors that the stream still uses.
    """

    def __init__(
        self,
        enqueue: Callable[[], Any],
        on_host: HostWork,
        result: list[Tensor],
        ledger: Ledger,
        kept: object = None,
    ) -> None:
        super().__init__(result)
        self._kept = kept
        self._end, self.on_host, self._ledger = functools.cache(enqueue), on_host, ledger
        ledger.add(self)

    def wait(self, timeout: timedelta | None = None) -> bool:
        if timeout:
            self.on_host.wait(timeout)
        if error := self.exception():
            raise error
        self._end().wait()
        self._kept = None
        self._ledger.remove(self)
        return True

    def is_completed(self) -> bool:
        has_ended = self.on_host.is_completed() and (not self.is_success() or self._end().query())
        if has_ended:
            self._ledger.remove(self)
        return bool(has_ended)

    def exception(self) -> Exception | None:
        return self.on_host.exception()

    def get_future(self) -> Any:
        devices = {tensor.device for tensor in self._result if tensor.is_cuda}
        future = torch.futures.Future(devices=list(devices))
        # A future's users wait for the stream on which it was completed.
        with torch.cuda.stream(torch.cuda.Stream(next(iter(devices), None))):
            self._end().wait()
            future.set_result(self._result)
        return future

    def _source_rank(self) -> int:
        return self.on_host._source_rank()


class Streams:
    """Runs a group's work on a stream of its own, after what the caller has enqueued."""

    def __init__(self, rank: int, ledger: Ledger) -> None:
        self._rank, self._ledger = rank, ledger
        self._stream_of = functools.cache(lambda device: torch.cuda.Stream(device, priority=-1))

    def run(
        self,
        calls: Sequence[Call],
        result: list[Tensor],
        enqueue: Callable[[list[Call]], HostWork],
    ) -> StreamWork:
        """`enqueue` gets the staged calls, and gives the host's part of the work."""
        device = (calls[0].inputs or calls[0].outputs)[0].device
        stream = self._stream_of(device)
        stream.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.stream(stream), torch.no_grad():
            staging = Staging(calls, self._rank)
            on_host = enqueue(staging.calls)
            staging.copy_back()
            end = stream.record_event()
        return StreamWork(lambda: end, on_host, result, self._ledger, kept=calls)

    def receive(self, tensor: Tensor, post: Callable[[Tensor], HostWork]) -> StreamWork:
        """No stream waits before the caller does, since it may be long before the sender comes."""
        with torch.cuda.device(tensor.device):
            crossing = Crossing([], [tensor])
            is_free = torch.cuda.current_stream().record_event()
        on_host = post(crossing.outputs[0])
        on_host.then(lambda: crossing.release(not on_host.is_success()))

        def fetch() -> Any:
            with torch.cuda.device(tensor.device):
                is_free.wait()
                crossing.fetch_outputs()
                return torch.cuda.current_stream().record_event()

        return StreamWork(fetch, on_host, [tensor], self._ledger)
