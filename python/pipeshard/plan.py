"""From a model, an optimizer and a mesh to a plan."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from pipeshard import _core
from pipeshard.batch import FlatBatch
from pipeshard.calls import PROGRAM, call_once, flags_of
from pipeshard.errors import UnsupportedError
from pipeshard.initialization import initialize
from pipeshard.job import Job
from pipeshard.optimizers import Optimizers, refusals_of
from pipeshard.state import ModelState
from pipeshard.workers import JobOptions, end_job_of, refresh
from pipeshard.workload import Forward, Loss, Workload, in_evaluation_mode

StrPath = str | os.PathLike[str]


class Plan:
    """What each device will run. `compile` makes one, and nothing has been started yet."""

    def __init__(
        self,
        workload: Workload,
        graph: _core.Graph,
        optimizers: Optimizers,
        clip_norm: float,
        flags: list[str],
    ) -> None:
        self._workload, self._graph, self._optimizers = workload, graph, optimizers
        self._clip_norm, self._flags = clip_norm, flags
        self._requires_grad = [slot.tensor.requires_grad for slot in workload.state.slots]
        # Finding this machine's GPUs starts a process, so that waits for the launch.
        self._is_local = not call_once(_core.has_gpus, flags)
        try:
            self._compile()
        except ValueError as error:
            if not self._is_local or "no plan fits in memory" not in str(error):
                raise
            self._is_local = False
            self._compile()

    def _compile(self) -> None:
        """A local plan is for the memory that this machine has free."""
        groups, program = self._optimizers.for_compiler(), PROGRAM if self._is_local else None
        self._plan = call_once(
            _core.compile, self._graph, groups, self._clip_norm, self._flags, program
        )

    def __repr__(self) -> str:
        return self._plan.summary().rstrip()

    def _repr_html_(self) -> str:
        page = self._plan.explain_html().replace("&", "&amp;").replace('"', "&quot;")
        return f'<iframe srcdoc="{page}" style="width: 100%; height: 40em; border: 0"></iframe>'

    def explain(self) -> str:
        """Its layout, memory, traffic and predicted time, for a person."""
        return self._plan.explain()

    def summary(self) -> dict[str, Any]:
        """The same for a program, as `pipeshard explain --json` gives it."""
        return dict(json.loads(self._plan.explain_json()))

    def save(self, path: StrPath) -> None:
        """Writes a plan for the `pipeshard` program, which runs it with `--weights`."""
        call_once(self._plan.save, os.fspath(path))

    def launch(
        self,
        *,
        weights: StrPath | None = None,
        save: StrPath | None = None,
        keep_dtypes: bool = False,
        stateful: Mapping[str, Any] | None = None,
        checkpoint: StrPath | None = None,
        checkpoint_every: int | None = None,
        checkpoint_keep: int | None = None,
        autosave: float = 600,
        resume: bool = False,
        max_restarts: int = 0,
        replay: bool = False,
        earlier_steps: int = 0,
        seed: int | None = None,
        timeout: float | None = None,
        transport: str | None = None,
        trace: StrPath | None = None,
        trace_kernels: bool = False,
        ssh: bool = False,
        ssh_option: Sequence[str] = (),
        remote_program: str | None = None,
        slurm: bool = False,
        partition: str | None = None,
        account: str | None = None,
        time: str | None = None,
        gpus_per_node: int | str | None = None,
        slurm_option: Sequence[str] = (),
        interface: str | None = None,
        token_file: StrPath | None = None,
        tls_ca: StrPath | None = None,
        tls_cert: StrPath | None = None,
        tls_key: StrPath | None = None,
    ) -> Job:
        """Starts the workers, and gives them the weights and the optimizer's state.

        Args:
            weights: A Hugging Face folder to stream the weights from, in place of the model's.
            save: A Hugging Face folder that gets the weights when the job ends.
            keep_dtypes: Rounds the trained weights to the model's 16 bits when they come back.
            stateful: Objects with `state_dict`, such as a scheduler, that go into checkpoints.
            replay: Keeps the batches since the last checkpoint, and repeats their steps after a
                restart, so that the script never notices one.
            earlier_steps: Those that the model and the optimizer have taken before, so that dropout
                goes on drawing as it would have without the break.

        The others are the flags of `pipeshard train`, with their values.
        """
        flags = flags_of(
            checkpoint=checkpoint,
            checkpoint_every=checkpoint_every,
            checkpoint_keep=checkpoint_keep,
            autosave=autosave,
            resume=resume,
            max_restarts=max_restarts,
            seed=seed,
            timeout=timeout,
            transport=transport,
            trace=trace,
            trace_kernels=trace_kernels,
            ssh=ssh,
            ssh_option=words_of(ssh_option),
            remote_program=remote_program,
            slurm=slurm,
            partition=partition,
            account=account,
            time=time,
            gpus_per_node=gpus_per_node,
            slurm_option=words_of(slurm_option),
            interface=interface,
            token_file=token_file,
            tls_ca=tls_ca,
            tls_cert=tls_cert,
            tls_key=tls_key,
        )
        core = call_once(_core.Job, self._flags + flags)
        if max_restarts and checkpoint is None:
            raise ValueError("max_restarts needs checkpoint=FOLDER, to go on from")
        end_job_of(self._workload.state.model)
        self._bring_up_to_date(core.is_local())
        options = JobOptions(
            weights=None if weights is None else Path(weights),
            save=None if save is None else Path(save).absolute(),
            keep_dtypes=keep_dtypes,
            stateful=dict(stateful or {}),
            checkpoint=None if checkpoint is None else Path(checkpoint).absolute(),
            checkpoint_every=checkpoint_every,
            autosave=autosave,
            max_restarts=max_restarts,
            replay=replay,
            earlier_steps=earlier_steps,
            precision="fp32" if "--precision=fp32" in self._flags else "bf16",
        )
        return Job(core, self._plan, self._workload, self._optimizers, options)

    def _bring_up_to_date(self, is_local: bool) -> None:
        state = self._workload.state
        for slot, requires_grad in zip(state.slots, self._requires_grad, strict=False):
            if slot.tensor.requires_grad != requires_grad:
                raise ValueError(f"requires_grad of '{slot.name}' has changed; compile again")
        self._optimizers.check_unchanged()
        earlier, self._optimizers = self._optimizers, Optimizers(self._optimizers.optimizers, state)
        if is_local != self._is_local or earlier.layout() != self._optimizers.layout():
            self._is_local = is_local
            try:
                self._compile()
            except BaseException:
                self._optimizers, self._is_local = earlier, False
                raise


def words_of(words: Sequence[str]) -> list[str]:
    return [words] if isinstance(words, str) else list(words)


def compile(
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer] | None,
    batch: Any,
    *,
    loss: Loss | None = None,
    forward: Forward | None = None,
    largest: Any = None,
    clip_norm: float | None = None,
    mesh: str | None = None,
    cluster: StrPath | None = None,
    device: str | None = None,
    device_memory: int | str | None = None,
    network_gbps: float | None = None,
    precision: str | None = None,
    stages: int | str | None = None,
    microbatches: int | str | None = None,
    schedule: str | None = None,
    shard: str | None = None,
    recompute: str | None = None,
    meshes: str | None = None,
    deterministic: bool = False,
    expert_load: bool = False,
) -> Plan:
    """Plans a model's training on a mesh. It starts nothing, and leaves the model as it is.

    Args:
        model: Any module. On the meta device, it is planned without weights.
        optimizer: SGD, Adam, AdamW or Muon, a list of them, or None to run forward only.
        batch: An example: tensors in a mapping, a tuple, or nested. Dimension 0 counts rows.
        loss: `loss(model, batch)` returns a scalar, or that and a dict of metrics. By default it
            is `model(**batch).loss`.
        forward: `forward(model, batch)` is what `Job.forward` runs. By default it calls the model.
        largest: The largest batch to plan memory for. By default it is the example.
        clip_norm: As `clip_grad_norm_` over the optimized parameters.

    The others are the flags of `pipeshard compile`, with their values.

    Raises:
        UnsupportedError: For all that cannot have PyTorch's meaning, at once.
    """
    if not isinstance(model, torch.nn.Module):
        raise ValueError(f"the model must be a torch.nn.Module, and is a {type(model).__name__}")
    if isinstance(loss, torch.nn.modules.loss._Loss):
        raise ValueError(
            "loss takes the model and the batch, as in lambda model, batch: criterion(...)"
        )
    if clip_norm is not None and not clip_norm > 0:
        raise ValueError(f"clip_norm must be more than 0, or None, and is {clip_norm}")
    flags = flags_of(
        mesh=mesh,
        cluster=cluster,
        device=device,
        device_memory=device_memory,
        network_gbps=network_gbps,
        precision=precision,
        stages=stages,
        microbatches=microbatches,
        schedule=schedule,
        shard=shard,
        recompute=recompute,
        meshes=meshes,
        deterministic=deterministic,
        expert_load=expert_load,
    )
    has_gpus = call_once(_core.has_gpus, flags)
    model = getattr(model, "_orig_mod", model)  # That of torch.compile.
    refresh(model)
    given = (
        list(optimizer)
        if isinstance(optimizer, Sequence)
        else [optimizer] * (optimizer is not None)
    )
    state = state_of(model, given)
    if precision is None:
        flags += flags_of(precision="bf16" if has_gpus and state.has_narrow_weights() else "fp32")
    workload = Workload(state, loss, forward)
    refusals = [reason for each in given for reason in refusals_of(each)]
    example = FlatBatch(batch if largest is None else largest)
    graph = first_graph(
        workload,
        example,
        [*refusals, *state.refusals()],
        trains=bool(given),
        has_loss=loss is not None,
    )
    optimizers = Optimizers(given, state)
    if given and not optimizers.groups:
        raise ValueError(
            "nothing would train: none of the optimizer's parameters requires a gradient"
        )
    limit = 0.0 if clip_norm in (None, float("inf")) else float(clip_norm)
    try:
        return Plan(workload, graph, optimizers, limit, flags)
    except ValueError as error:
        if given and not any(slot.is_saved for group in optimizers.groups for slot in group.slots):
            raise ValueError(
                f"{error}; the optimizer has none of this model's parameters"
            ) from None
        raise


def state_of(model: torch.nn.Module, optimizers: list[Any]) -> ModelState:
    groups = [group for each in optimizers for group in getattr(each, "param_groups", ())]
    state = ModelState(model, [tensor for group in groups for tensor in group["params"]])
    initialize(state, [slot for slot in state.slots if slot.is_constant and slot.tensor.is_meta])
    return state


def first_graph(
    workload: Workload, example: FlatBatch, refusals: list[str], trains: bool, has_loss: bool
) -> _core.Graph:
    try:
        if trains:
            graph = workload.training.for_plan(example)
        else:
            with in_evaluation_mode(workload.state.model):
                graph = (workload.evaluation if has_loss else workload.inference).for_plan(example)
    except UnsupportedError as error:
        raise UnsupportedError(refusals + error.reasons) from error.__cause__
    if refusals:
        raise UnsupportedError(refusals)
    return graph
