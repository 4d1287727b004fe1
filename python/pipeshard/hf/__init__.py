"""The Trainer of transformers, with its steps and its evaluation on a mesh."""

from pipeshard.hf.trainer import Trainer, TrainerMixin

__all__ = ["Trainer", "TrainerMixin"]
