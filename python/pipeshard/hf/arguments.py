"""What a Trainer is given: `parallel`, and the arguments that a job cannot honour."""

import contextlib
import inspect
import os
from collections.abc import Iterator, Mapping
from typing import Any

import transformers

import pipeshard
from pipeshard import _core
from pipeshard.calls import call_once, flags_of

SHARDS = 'leave it out, and choose with parallel=dict(shard="zero3"), or let the planner'
REMEDIES = {
    "fp16": "use bf16=True, which needs no loss scaling",
    "fp16_full_eval": "use bf16=True",
    "bf16_full_eval": "use bf16=True, which evaluates in bf16 too",
    "deepspeed": SHARDS,
    "fsdp": SHARDS,
    "parallelism_config": SHARDS,
    "auto_find_batch_size": "the planner splits a batch that does not fit into microbatches",
    "use_liger_kernel": "workers have kernels of their own",
    "enable_jit_checkpoint": "it would save between a step and its count; use save_steps",
    "debug": "its hooks would run in this process; parallel=dict(trace=FILE) records a step",
    "activation_offloading": "the planner recomputes what does not fit",
}
OPTIMIZERS = ("adamw_torch", "adamw_torch_fused", "sgd")
OF_THE_TRAINER = {
    "clip_norm": "max_grad_norm",
    "loss": "compute_loss",
    "forward": "prediction_step",
    "largest": "the first batch",
    "weights": "from_pretrained",
    "save": "save_model",
    "checkpoint": "save_strategy",
    "resume": "resume_from_checkpoint",
    "stateful": "callbacks with a state",
    "replay": "max_restarts alone",
    "earlier_steps": "resume_from_checkpoint",
}
HARDWARE = ("mesh", "cluster", "device", "device_memory", "network_gbps")
OF_RESTARTS = ("max_restarts", "checkpoint_every", "checkpoint_keep", "autosave")


def keywords_of(function: Any) -> set[str]:
    parameters = inspect.signature(function).parameters.values()
    return {each.name for each in parameters if each.kind == each.KEYWORD_ONLY}


class Parallel:
    """The keywords of `compile` and of `launch`, and `replicas`."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        self.replicas = given.get("replicas", 1)
        if type(self.replicas) is not int or self.replicas < 1:
            raise ValueError(f"parallel['replicas'] must be 1 or more, and is {self.replicas!r}")
        for name in given.keys() & OF_THE_TRAINER.keys():
            raise ValueError(f"in place of parallel['{name}'], Trainer has {OF_THE_TRAINER[name]}")
        self.compile = {k: v for k, v in given.items() if k in keywords_of(pipeshard.compile)}
        self.launch = {k: v for k, v in given.items() if k in keywords_of(pipeshard.Plan.launch)}
        for name in given.keys() - {"replicas", *self.compile, *self.launch}:
            raise ValueError(f"parallel has '{name}', which neither compile nor launch takes")

    def hardware(self) -> dict[str, Any]:
        return {name: value for name, value in self.compile.items() if name in HARDWARE}

    def has_gpus(self) -> bool:
        return call_once(_core.has_gpus, flags_of(**self.hardware()))

    def launch_for_inference(self) -> dict[str, Any]:
        return {k: v for k, v in self.launch.items() if k not in (*OF_RESTARTS, "trace")}


def refuse_torchrun() -> None:
    if "TORCHELASTIC_RUN_ID" in os.environ or int(os.environ.get("LOCAL_RANK", -1)) >= 0:
        raise ValueError(
            "Pipeshard starts its own workers, so run the script with python, and not under"
            " torchrun or accelerate launch; parallel=dict(replicas=N) keeps the batch of N"
            " processes"
        )


def refusals_of(args: transformers.TrainingArguments, has_own_optimizer: bool) -> Iterator[str]:
    for name, remedy in REMEDIES.items():
        if getattr(args, name, None):
            yield f"the argument {name} is not supported; {remedy}"
    if args.mixed_precision not in ("no", "bf16") and not args.fp16:
        yield f"mixed precision in {args.mixed_precision} is not supported; use bf16=True"
    optim = getattr(args.optim, "value", args.optim)
    if optim not in OPTIMIZERS and not has_own_optimizer:
        yield (
            f"the argument optim='{optim}' is not supported; use adamw_torch, whose state takes"
            ' less memory on each device with parallel=dict(shard="zero1")'
        )


def refusals_of_callbacks(callbacks: list[transformers.TrainerCallback]) -> Iterator[str]:
    usual = transformers.TrainerCallback.on_pre_optimizer_step
    for callback in callbacks:
        if getattr(type(callback), "on_pre_optimizer_step", usual) is not usual:
            yield (
                f"{type(callback).__name__}.on_pre_optimizer_step cannot run, since gradients stay"
                " on the workers; use on_step_begin or on_step_end"
            )


def keep_to_cpu(args: transformers.TrainingArguments) -> None:
    """The script's own model leaves the GPUs to the workers."""
    args.use_cpu, args.dataloader_pin_memory = True, False
    vars(args).pop("_setup_devices", None)
    assert args.device.type == "cpu"  # Reading it sets the device up again.


@contextlib.contextmanager
def without_wrappers(args: transformers.TrainingArguments) -> Iterator[None]:
    """An Accelerator made meanwhile adds neither autocast nor torch.compile to the model."""
    given = args.mixed_precision, args.torch_compile_backend
    args.mixed_precision, args.torch_compile_backend = "no", "no"
    try:
        yield
    finally:
        args.mixed_precision, args.torch_compile_backend = given
