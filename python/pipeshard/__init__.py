"""Trains a PyTorch model, unchanged, in pipeline stages and shards on a mesh of devices."""

from pipeshard.errors import RestartedError, UnsupportedError
from pipeshard.job import Evaluation, Job, StepResult
from pipeshard.plan import Plan, compile

__all__ = [
    "Evaluation",
    "Job",
    "Plan",
    "RestartedError",
    "StepResult",
    "UnsupportedError",
    "compile",
]
