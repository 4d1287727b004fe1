"""Chooses the way of each call, by the devices of its tensors and of the group's ranks."""

import functools
import logging
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from pipeshard._core import Collective, Route
from pipeshard.distributed import cuda
from pipeshard.distributed.calls import Call, Staging, check
from pipeshard.distributed.host import Host
from pipeshard.distributed.meeting import Meeting, Process
from pipeshard.distributed.mixed import Mixture, Ways
from pipeshard.distributed.nccl import Nccl, check_reduction
from pipeshard.distributed.work import HostWork, Job, JobProgress, Ledger, Runner, Work

LEAVING_SECONDS = 3


def are_on_gpu(calls: Sequence[Call]) -> bool:
    found = {cuda.is_on_gpu(t) for call in calls for t in (*call.inputs, *call.outputs)}
    if len(found) > 1:
        raise ValueError("one call has tensors on both the CPU and a GPU")
    return True in found


class Router:
    def __init__(self, meeting: Meeting, own: Process) -> None:
        processes = [Process(*each) for each in meeting.exchange(own)]
        has_gpu = [process.has_gpu for process in processes]
        self._rank, self._ledger, self._hosts = meeting.rank, Ledger(), list[Host]()
        self._failure, self._is_closed = "", False
        self._streams = cuda.Streams(meeting.rank, self._ledger)
        self._sender = Runner()  # Once a GPU's tensor has been sent, it keeps all sends in order.
        self._mixer = Runner()  # The host's part of a mixed group's collectives.

        def connect(ranks: Sequence[int]) -> Host | None:
            host = Host.connect(meeting, processes, ranks, self._ledger)
            self._hosts += [host] if host else []
            return host

        self._mixture = Mixture(has_gpu, meeting.rank) if len(set(has_gpu)) > 1 else None
        self._gpu_hosts = connect(self._mixture.gpus) if self._mixture else None
        self._bridge = connect(self._mixture.bridge) if self._mixture else None
        # After this one's barrier, nobody needs the store.
        connect(range(meeting.size))
        self._all = self._hosts[-1]
        among_gpus = sum(has_gpu[: meeting.rank]), sum(has_gpu)
        self._nccl = Nccl(meeting.store("nccl"), *among_gpus, meeting.timeout)

    def issue(self, calls: Sequence[Call], result: list[Tensor], is_awaited: bool) -> Work:
        for call in calls:
            check(call)
        if are_on_gpu(calls):
            self._check_health()
            for call in calls:
                check_reduction(call)
            enqueue = self._enqueue_mixed if self._mixture else self._enqueue_among_gpus
            return self._watched(self._streams.run(calls, result, enqueue))
        if not self._mixture:
            return self._all.issue(calls, result, is_awaited)
        staging = Staging(calls, self._rank)
        job = self._mix(functools.partial(self._run_mixed, staging.calls))
        return HostWork(JobProgress(job), result, staging.copy_back, self._ledger)

    def send(self, tensor: Tensor, peer: int, tag: int) -> Work:
        call = Call(Collective.BROADCAST, [tensor])
        check(call)

        def send_copy(staged: list[Call]) -> HostWork:
            crossing = cuda.Crossing(staged[0].inputs, [])

            def post() -> HostWork:
                crossing.await_inputs(self._is_over)
                return self._all.post(crossing.inputs[0], True, peer, tag)

            return self._work_of(self._sender.submit(post), [], is_in_order=False)

        if cuda.is_on_gpu(tensor):
            self._check_health()
            return self._watched(self._streams.run([call], [tensor], send_copy))
        if not self._sender.has_started():
            return self._all.post(tensor, True, peer, tag)
        job = self._sender.submit(lambda: self._all.post(tensor, True, peer, tag))
        return self._work_of(job, [tensor], is_in_order=False)

    def receive(self, tensor: Tensor, peer: int, tag: int) -> Work:
        check(Call(Collective.BROADCAST, [], [tensor]))
        if not cuda.is_on_gpu(tensor):
            return self._all.post(tensor, False, peer, tag)
        self._check_health()
        post = functools.partial(self._all.post, is_sent=False, peer=peer, tag=tag)
        return self._watched(self._streams.receive(tensor, post))

    def sweep(self) -> None:
        self._ledger.sweep()

    def abort(self, reason: str) -> None:
        self._abort_hosts(reason)
        self._nccl.abort()

    def close(self) -> None:
        if self._is_closed:
            return
        for runner in (self._sender, self._mixer):
            runner.end()
            runner.join(LEAVING_SECONDS)
        self._is_closed = True
        for host in self._hosts:
            host.close()
        self._sender.join()
        self._mixer.join()
        self._ledger.close()
        self._nccl.close()

    def _abort_hosts(self, reason: str) -> None:
        if not self._is_over():
            self._failure = reason
            for host in self._hosts:
                host.abort(reason)

    def _is_over(self) -> bool:
        return self._is_closed or bool(self._failure)

    def _check_health(self) -> None:
        if self._is_over():
            raise dist.DistBackendError(self._failure or "the process group has been destroyed")

    def _work_of(self, job: Job, result: list[Tensor], is_in_order: bool = True) -> HostWork:
        return HostWork(JobProgress(job), result, lambda: None, self._ledger, is_in_order)

    def _watched(self, work: cuda.StreamWork) -> Work:
        """The caller may never ask for a GPU's error, and NCCL would wait for good."""

        def end_if_failed() -> None:
            if error := work.exception():
                logging.getLogger("pipeshard").error("%s", error)
                self.abort(str(error))

        work.on_host.then(end_if_failed)
        return work

    def _enqueue_among_gpus(self, staged: list[Call]) -> HostWork:
        agreement = self._all.compare(staged, Route.AMONG_GPUS)
        if not self._nccl.is_connected():
            agreement.wait()
        self._nccl.run(staged)
        return agreement

    def _mix(self, function: Callable[[], None]) -> Job:
        """A rank that fails here would leave the others waiting in another communicator."""

        def run() -> None:
            try:
                self._check_health()
                function()
            except Exception as error:
                self._abort_hosts(str(error))
                raise

        return self._mixer.submit(run)

    def _agree(self, staged: list[Call]) -> None:
        self._all.compare(staged, Route.ELSEWHERE).wait()

    def _run_mixed(self, staged: list[Call]) -> None:
        assert self._mixture
        self._agree(staged)
        hosts = self._gpu_hosts, self._bridge, self._all
        ways = Ways(*((host or self._all).run for host in hosts))
        with torch.inference_mode():
            for call in staged:
                if call.kind is not Collective.BARRIER:
                    self._mixture.run(call, ways)

    def _enqueue_mixed(self, staged: list[Call]) -> HostWork:
        assert self._mixture
        jobs = [self._mix(functools.partial(self._agree, staged))]
        if len(self._mixture.gpus) > 1 and not self._nccl.is_connected():
            jobs[0].result()

        def cross(host: Host | None, calls: Sequence[Call]) -> None:
            assert host
            jobs.append(self._cross(host, calls))

        bridge, direct = (functools.partial(cross, host) for host in (self._bridge, self._all))
        for call in staged:
            self._mixture.run(call, Ways(self._nccl.run, bridge, direct))
        return self._work_of(jobs[-1], [])

    def _cross(self, host: Host, calls: Sequence[Call]) -> Job:
        crossing = cuda.Crossing(
            [t for call in calls for t in call.inputs], [t for call in calls for t in call.outputs]
        )
        inputs, outputs = iter(crossing.inputs), iter(crossing.outputs)
        on_host = [
            call._replace(
                inputs=[next(inputs) for _ in call.inputs],
                outputs=[next(outputs) for _ in call.outputs],
            )
            for call in calls
        ]

        def exchange() -> None:
            crossing.await_inputs(self._is_over)
            host.run(on_host)

        job = self._mix(exchange)
        job.add_done_callback(lambda _: crossing.release(job.exception() is not None))
        crossing.fetch_outputs()
        return job
