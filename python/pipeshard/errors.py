"""Bad input raises a ValueError, and a failure while running a RuntimeError."""

import logging

log = logging.getLogger("pipeshard")


class UnsupportedError(ValueError):
    """The job has parts whose meaning in PyTorch cannot be kept. `reasons` lists them all."""

    def __init__(self, reasons: list[str]) -> None:
        self.reasons = list(dict.fromkeys(reasons))
        super().__init__(self.reasons)

    def __str__(self) -> str:
        return "\n".join(["Pipeshard cannot run this job as PyTorch would:", *self.reasons])


class RestartedError(RuntimeError):
    """The job has lost a worker, and has gone back to the state after `steps_done` steps."""

    def __init__(self, steps_done: int) -> None:
        super().__init__(steps_done)
        self.steps_done = steps_done

    def __str__(self) -> str:
        return f"the job has restarted from its checkpoint; go on from step {self.steps_done + 1}"
