"""Trainer's own loop runs as ever. Its batches are collected, and a job takes the step."""

import contextlib
import copy
import math
import shutil
import types
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unittest import mock

import torch
import transformers

import pipeshard
from pipeshard.batch import NARROW_FLOATS
from pipeshard.hf import arguments, sft
from pipeshard.tracing.python_values import Relay
from pipeshard.workers import refresh

RESTARTS = ".pipeshard-restarts"  # In the output folder, for as long as a run lasts.
OWN_STEP = (
    "training_step must get its loss from compute_loss, and only scale it, since gradients stay on"
    " the workers; override compute_loss instead"
)

if TYPE_CHECKING:
    from transformers import Trainer as _Base
else:
    _Base = object


class TrainerMixin(_Base):
    """Put it before a subclass of `transformers.Trainer`: `class Tuner(TrainerMixin, SFTTrainer)`.

    Args:
        parallel: Keywords of `pipeshard.compile` and of `Plan.launch`. Its `replicas` multiplies
            the batch, as the process count of torchrun would.
    """

    def __init__(
        self, *given: Any, parallel: Mapping[str, Any] | None = None, **named: Any
    ) -> None:
        arguments.refuse_torchrun()
        self._parallel = arguments.Parallel(parallel or {})
        self._job: pipeshard.Job | None = None
        self._batches: list[dict[str, Any]] = []  # Of the step that is being collected.
        self._grad_norm: float | None = None  # Of a step that the loop has not finished yet.
        self._sft_metrics: dict[str, torch.Tensor] = {}  # While a loss is exported.
        super().__init__(*given, **named)
        has_optimizer = self.optimizer is not None or self.optimizer_cls_and_kwargs is not None
        self._refuse(has_optimizer)
        self._precision = "bf16" if self.args.mixed_precision == "bf16" else None
        if self._parallel.replicas > 1:
            self.args: Any = copy.copy(self.args)
            self.args.per_device_train_batch_size *= self._parallel.replicas
            self._train_batch_size = self.args.train_batch_size

    def _refuse(self, has_own_optimizer: bool, *others: str) -> None:
        if reasons := [*arguments.refusals_of(self.args, has_own_optimizer), *others]:
            raise pipeshard.UnsupportedError(reasons)

    def create_accelerator_and_postprocess(self) -> None:
        self._refuse(has_own_optimizer=True)  # That is not known yet.
        arguments.keep_to_cpu(self.args)
        with arguments.without_wrappers(self.args):
            super().create_accelerator_and_postprocess()
        self.accelerator.clip_grad_norm_ = self._take_grad_norm

    def train(self, resume_from_checkpoint: Any = None, *given: Any, **named: Any) -> Any:
        self._refuse(True, *arguments.refusals_of_callbacks(self.callback_handler.callbacks))
        if resume_from_checkpoint:
            self._widen()
        self._batches, self._grad_norm = [], None
        with self._ending_job():
            output = super().train(resume_from_checkpoint, *given, **named)
            refresh(self.model)  # While a lost worker can still be replaced.
            return output

    def _widen(self) -> None:
        """A checkpoint has float32 weights, which a 16-bit model would round as it loads them."""
        trained = [weight for weight in self.model.parameters() if weight.requires_grad]
        if any(weight.dtype in NARROW_FLOATS for weight in trained):
            self.model.float()
            self._precision = "bf16" if self._parallel.has_gpus() else self._precision

    @contextlib.contextmanager
    def _ending_job(self) -> Iterator[None]:
        try:
            yield
        finally:
            job, self._job = self._job, None
            if job is not None:
                job.close(checkpoint=False)
                shutil.rmtree(Path(self.args.output_dir, RESTARTS), ignore_errors=True)

    def training_step(self, model: Any, inputs: Any, *given: Any, **named: Any) -> torch.Tensor:
        """The last batch of a step returns the loss of them all."""
        step = super().training_step
        self._batches += self._record(lambda: step(model, inputs, *given, **named))
        if not self.accelerator.sync_gradients:
            return torch.zeros(())
        batches, self._batches = self._batches, []
        self._job = self._job or self._launch_training(batches[0])
        result = self._job.step(*batches)
        self._grad_norm = result.grad_norm
        if result.metrics:
            sft.note_metrics(self, [batch["inputs"] for batch in batches], result.metrics)
        return torch.tensor(result.loss)

    def _record(self, step: Callable[[], object]) -> list[dict[str, Any]]:
        """Runs a step on placeholders for its losses, whose gradients tell how it scales them.

        They are NaN, and so is their gradient after anything but a scaling.
        """
        calls: list[tuple[torch.Tensor, dict[str, Any]]] = []

        def note(_: object, inputs: Any, **keywords: Any) -> torch.Tensor:
            loss = torch.full((), math.nan, requires_grad=True)
            calls.append((loss, {"inputs": dict(inputs), "keywords": keywords}))
            return loss.clone()

        with mock.patch.object(self, "compute_loss", note):
            step()
        is_scaled = all(loss.grad is not None and loss.grad.isfinite() for loss, _ in calls)
        if not calls or not is_scaled or any(w.grad is not None for w in self.model.parameters()):
            raise pipeshard.UnsupportedError([OWN_STEP])
        return [batch | {"scale": loss.grad} for loss, batch in calls]

    def _take_grad_norm(self, *_: object, **__: object) -> torch.Tensor:
        norm, self._grad_norm = self._grad_norm, None
        if norm is None:
            raise pipeshard.UnsupportedError([OWN_STEP])
        return torch.tensor(norm)

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        inherited: Any = super().compute_loss
        if not sft.is_loss_of_sft(inherited.__func__):
            return inherited(
                model, inputs, return_outputs=return_outputs, num_items_in_batch=num_items_in_batch
            )
        loss, outputs, self._sft_metrics = sft.compute_loss(self, model, inputs, num_items_in_batch)
        return (loss, outputs) if return_outputs else loss

    def _relay(self, function: Callable[[Any, Any], Any]) -> Relay:
        """`function` with the metrics, and with the code whose Python values an export takes."""

        def with_metrics(model: Any, batch: Any) -> tuple[Any, dict[str, torch.Tensor]]:
            result = function(model, batch)
            metrics, self._sft_metrics = self._sft_metrics, {}
            return result, metrics

        defined = [vars(each).get("compute_loss") for each in type(self).__mro__]
        functions = [sft.compute_loss if sft.is_loss_of_sft(each) else each for each in defined]
        functions += [sft.balance_loss] if getattr(self, "aux_loss_enabled", False) else []
        methods: list[Any] = [
            types.MethodType(each, self)
            for each in functions
            if each not in (None, TrainerMixin.compute_loss)
        ]
        return Relay(
            with_metrics, methods + [self.compute_loss_func] * bool(self.compute_loss_func)
        )

    def _scaled_loss(self, model: Any, batch: dict[str, Any]) -> Any:
        with self.compute_loss_context_manager():
            return self.compute_loss(model, batch["inputs"], **batch["keywords"]) * batch["scale"]

    def _prediction(self, model: Any, batch: dict[str, Any]) -> Any:
        ignored = None if batch["ignored"] is None else batch["ignored"].split()
        return super().prediction_step(model, batch["inputs"], batch["loss_only"], ignored)

    def _launch_training(self, batch: dict[str, Any]) -> pipeshard.Job:
        optimizer: Any = self.optimizer
        while hasattr(optimizer, "accelerator_state"):
            optimizer = optimizer.optimizer
        defaults = {"precision": self._precision, "deterministic": self.args.full_determinism}
        plan = pipeshard.compile(
            self.model,
            optimizer,
            batch,
            loss=self._relay(self._scaled_loss),
            forward=self._relay(self._prediction),
            clip_norm=self.args.max_grad_norm if self.args.max_grad_norm > 0 else None,
            **defaults | self._parallel.compile,
        )
        options = {"seed": self.args.seed, "earlier_steps": self.state.global_step}
        if self._parallel.launch.get("max_restarts"):
            folder = Path(self.args.output_dir, RESTARTS)
            shutil.rmtree(folder, ignore_errors=True)
            options |= {"checkpoint": folder, "checkpoint_keep": 1, "replay": True}
        return plan.launch(**options | self._parallel.launch)

    def evaluation_loop(self, *given: Any, **named: Any) -> Any:
        with self._ending_job() if self._job is None else contextlib.nullcontext():
            return super().evaluation_loop(*given, **named)

    def prediction_step(
        self,
        model: Any,
        inputs: Any,
        prediction_loss_only: bool,
        ignore_keys: list[str] | None = None,
        **named: Any,
    ) -> Any:
        if getattr(self.args, "predict_with_generate", False) and not prediction_loss_only:
            return super().prediction_step(model, inputs, False, ignore_keys, **named)
        ignored = None if ignore_keys is None else " ".join(ignore_keys)
        batch = {
            "inputs": dict(inputs),
            "loss_only": bool(prediction_loss_only),
            "ignored": ignored,
        }
        self._job = self._job or self._launch_inference(batch)
        outputs, metrics = self._job.forward(batch)
        if metrics:
            sft.note_metrics(self, [inputs], {name: float(m) for name, m in metrics.items()})
        return outputs

    def _launch_inference(self, batch: dict[str, Any]) -> pipeshard.Job:
        precision = self._parallel.compile.get("precision", self._precision)
        plan = pipeshard.compile(
            self.model,
            None,
            batch,
            forward=self._relay(self._prediction),
            precision="bf16" if precision == "fp8" else precision,
            **self._parallel.hardware(),
        )
        return plan.launch(**self._parallel.launch_for_inference())


class Trainer(TrainerMixin, transformers.Trainer):
    """`transformers.Trainer`, which also takes `parallel`: see `TrainerMixin`."""
