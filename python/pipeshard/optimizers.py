"""PyTorch's optimizers as a plan's groups: their kinds, their numbers and their state."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from pipeshard import _core
from pipeshard.guards import state_table
from pipeshard.state import ModelState, Slot

STEPS = "@steps"
STATE_KEYS = {
    "@momentum": "momentum_buffer",
    "@mean": "exp_avg",
    "@square": "exp_avg_sq",
    "@largest_square": "max_exp_avg_sq",
}
FIXED_OPTIONS = ("dampening", "nesterov", "maximize", "amsgrad", "decoupled_weight_decay")
FIXED_OPTIONS_OF_MUON = ("nesterov", "ns_coefficients", "ns_steps", "eps", "adjust_lr_fn")


def refusals_of(optimizer: Any) -> Iterator[str]:
    name = type(optimizer).__name__
    # A subclass may only choose the defaults. PyTorch wraps the `step` of each class that is used.
    step = getattr(type(optimizer), "step", None)
    kinds = [torch.optim.SGD, torch.optim.Adam, torch.optim.Muon]
    if not any(isinstance(optimizer, k) and unwrapped(step) is unwrapped(k.step) for k in kinds):
        yield (
            f"the optimizer {name} is not supported; use SGD, Adam, AdamW or Muon of torch.optim,"
            ' whose state takes less memory on each device with shard="zero1"'
        )
    elif optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
        yield f"the optimizer {name} has hooks on its step, which workers cannot run"


def fixed_options_of(optimizer: torch.optim.Optimizer) -> tuple[str, ...]:
    return FIXED_OPTIONS_OF_MUON if isinstance(optimizer, torch.optim.Muon) else FIXED_OPTIONS


def unwrapped(function: Any) -> Any:
    return unwrapped(function.__wrapped__) if hasattr(function, "__wrapped__") else function


@dataclass
class Group:
    """The weights of one of an optimizer's groups whose state has taken equally many steps."""

    optimizer: torch.optim.Optimizer
    index: int
    steps: int | None  # None if no formula counts them.
    slots: list[Slot]

    @property
    def options(self) -> dict[str, Any]:
        return self.optimizer.param_groups[self.index]  # type: ignore[no-any-return]

    def numbers(self) -> dict[str, float]:
        options = self.options
        numbers = {"lr": options["lr"], "weight_decay": options["weight_decay"]}
        if isinstance(self.optimizer, torch.optim.Adam):
            numbers |= dict(zip(("beta1", "beta2"), options["betas"], strict=True))
            numbers["epsilon"] = options["eps"]
        elif options["momentum"] != 0 or self.has_momentum or self.is_muon:
            numbers["momentum"] = options["momentum"]
        return {name: float(number) for name, number in numbers.items()}

    @property
    def is_muon(self) -> bool:
        return isinstance(self.optimizer, torch.optim.Muon)

    def __post_init__(self) -> None:
        self.has_momentum = self.options.get("momentum", 0) != 0

    def kind(self) -> "_core.Sgd | _core.Adam | _core.Muon":
        options = self.options
        numbers: dict[str, Any] = self.numbers()
        if self.is_muon:
            return _core.Muon(
                **numbers,
                nesterov=bool(options["nesterov"]),
                matches_adamw=options["adjust_lr_fn"] == "match_rms_adamw",
                coefficients=options["ns_coefficients"],
                steps=options["ns_steps"],
                epsilon=options["eps"],
            )
        numbers["maximize"] = bool(options["maximize"])
        if isinstance(self.optimizer, torch.optim.Adam):
            decoupled = bool(options["decoupled_weight_decay"])
            return _core.Adam(**numbers, decoupled=decoupled, amsgrad=bool(options["amsgrad"]))
        numbers.setdefault("momentum", 0.0)
        return _core.Sgd(
            **numbers, dampening=options["dampening"], nesterov=bool(options["nesterov"])
        )


def steps_of(optimizer: torch.optim.Optimizer, options: dict[str, Any], slot: Slot) -> int | None:
    state = state_table(optimizer).get(slot.tensor, {})
    if isinstance(optimizer, torch.optim.Adam):
        return int(state.get("step", 0))
    is_dampened = options["momentum"] != 0 and options.get("dampening", 0) != 0
    return int(state.get("momentum_buffer") is not None) if is_dampened else None


class Optimizers:
    """Their groups and their state as they are now."""

    def __init__(self, optimizers: Sequence[torch.optim.Optimizer], state: ModelState) -> None:
        self.optimizers = optimizers
        self.groups: list[Group] = []
        self._owners: dict[str, tuple[Group, Slot]] = {}
        for optimizer in optimizers:
            for index, options in enumerate(optimizer.param_groups):
                self._add_groups(optimizer, index, [state.slot_of(p) for p in options["params"]])
        counted = [group.steps for group in self.groups if group.steps is not None]
        self.steps = min(counted, default=0)
        self.groups.sort(key=self._extra_steps)  # The first may have none.
        self._structure = self._describe_structure()

    def _add_groups(self, optimizer: torch.optim.Optimizer, index: int, slots: list[Slot]) -> None:
        by_steps: dict[int | None, Group] = {}
        for slot in slots:
            if slot.kind != _core.StateKind.TRAINED:
                continue
            if slot.name in self._owners:
                raise ValueError(f"'{slot.name}' is optimized twice")
            steps = steps_of(optimizer, optimizer.param_groups[index], slot)
            group = by_steps.setdefault(steps, Group(optimizer, index, steps, []))
            group.slots.append(slot)
            self._owners[slot.name] = group, slot
        self.groups += by_steps.values()

    def _extra_steps(self, group: Group) -> int:
        return 0 if group.steps is None else group.steps - self.steps

    def for_compiler(self) -> list["_core.Group"]:
        return [
            (g.kind(), [slot.name for slot in g.slots], self._extra_steps(g)) for g in self.groups
        ]

    def layout(self) -> object:
        """All that a plan is compiled for."""
        groups = [(g.slots, self._extra_steps(g), g.has_momentum) for g in self.groups]
        return groups, self._structure

    def _describe_structure(self) -> list[tuple[object, ...]]:
        return [
            (len(options["params"]), *map(options.get, fixed_options_of(optimizer)))
            for optimizer in self.optimizers
            for options in optimizer.param_groups
        ]

    def check_unchanged(self) -> None:
        if self._describe_structure() != self._structure:
            names = dict.fromkeys(n for each in self.optimizers for n in fixed_options_of(each))
            raise ValueError(
                f"the optimizer's groups, or one of {', '.join(names)}, have changed, which"
                " a job cannot follow; compile again"
            )

    def state_of(self, name: str) -> torch.Tensor | None:
        """The optimizer's own tensor for one of a plan's states, if it has one yet."""
        if name == STEPS:
            return torch.tensor(float(self.steps))
        weight, _, suffix = name.rpartition("@")
        group, slot = self._owners[weight]
        return state_table(group.optimizer).get(slot.tensor, {}).get(STATE_KEYS["@" + suffix])

    def set_state(self, name: str, values: torch.Tensor) -> None:
        weight, _, suffix = name.rpartition("@")
        group, slot = self._owners[weight]
        state_table(group.optimizer)[slot.tensor][STATE_KEYS["@" + suffix]] = values.to(slot.tensor)

    def set_steps(self, steps: int) -> None:
        """Call it once the other state is set."""
        for group, slot in self._owners.values():
            state = state_table(group.optimizer).get(slot.tensor, {})
            if "exp_avg" in state:
                state["step"] = torch.tensor(float(steps + self._extra_steps(group)))

    def note_step(self) -> None:
        """Keeps a scheduler from warning that the optimizer has never stepped."""
        for optimizer in self.optimizers:
            optimizer._opt_called = True

    def state_dict(self) -> dict[str, Any]:
        """The numbers of the groups, from which many schedulers go on."""
        groups = [options for each in self.optimizers for options in each.param_groups]
        return {"groups": [{k: v for k, v in each.items() if k != "params"} for each in groups]}

    def load_state_dict(self, stored: dict[str, Any]) -> None:
        groups = [options for each in self.optimizers for options in each.param_groups]
        for options, numbers in zip(groups, stored["groups"], strict=True):
            options.update(numbers)
