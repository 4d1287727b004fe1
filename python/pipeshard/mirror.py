"""Keeps a model and its optimizers in step with the state that a job's workers hold."""

import functools
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from pipeshard import _core
from pipeshard.batch import NARROW_FLOATS
from pipeshard.calls import Progress
from pipeshard.errors import log
from pipeshard.folders import FolderReader
from pipeshard.guards import BeforeReading, GuardedState, mark_fresh, mark_stale, unguarded
from pipeshard.initialization import initialize
from pipeshard.optimizers import STEPS, Optimizers
from pipeshard.state import Mark, ModelState, Slot, widened

# Passes the pieces of those states to a function.
Reader = Callable[[list[str], "_core.Write"], None]

_forbidden: "weakref.WeakKeyDictionary[torch.nn.Module, list[Any]]" = weakref.WeakKeyDictionary()


class Mirror:
    def __init__(
        self,
        state: ModelState,
        optimizers: Optimizers,
        plan: _core.Plan,
        folder: Path | None,
        keep_dtypes: bool,
    ) -> None:
        self.state, self.optimizers = state, optimizers
        self.slots = {slot.name: slot for slot in state.variables()}
        changing, self._narrow = plan.changing_state(), set(plan.narrow_state())
        self._trained = {name for name in changing if name in self.slots}
        self._optimizer_shapes = {n: shape for n, shape in changing.items() if n not in self.slots}
        is_rounded = any(self.slots[name].tensor.dtype in NARROW_FLOATS for name in self._trained)
        self._widens = is_rounded and not keep_dtypes
        self._loads = FolderReader(folder, state).loads if folder else {}
        self._latest: tuple[str, torch.Tensor] | None = None  # That was supplied.
        self._make_missing(folder)
        self.stale = {slot.name for slot in self._loads}  # The model's tensors that are behind.
        self.is_optimizer_stale = self._has_stepped = False
        self._flags = [(slot, slot.tensor.requires_grad) for slot in self.slots.values()]
        self._marks = {name: Mark(slot) for name, slot in self.slots.items()}
        self._hooks: list[Any] = []
        self._fetch: Callable[..., None] | None = None
        self._guarded: dict[str, torch.Tensor] = {}  # Stale tensors, whose use fetches them.
        self._guarded_states: list[tuple[torch.optim.Optimizer, GuardedState]] = []

    def _make_missing(self, folder: Path | None) -> None:
        lacking = [slot for slot in self.slots.values() if slot not in self._loads]
        on_meta = [slot for slot in lacking if slot.tensor.is_meta]
        if folder is None and on_meta:
            raise ValueError(
                f"'{on_meta[0].name}' is on the meta device; launch with weights=FOLDER"
            )
        initialize(self.state, on_meta)
        if folder and (names := [slot.name for slot in lacking if slot.is_saved]):
            log.warning(
                "%s lacks these, which start from their layers' initialization: %s",
                folder,
                ", ".join(names),
            )

    def fits_this_process(self) -> bool:
        if any(slot.tensor.is_meta for slot in self.slots.values()):
            return False
        shapes = self._optimizer_shapes
        new = [shapes[name] for name in shapes if self.optimizers.state_of(name) is None]
        needed = sum(4 * torch.Size(shape).numel() for shape in new)
        needed += sum(2 * slot.shape.numel() for slot in self.slots.values() if self._widens)
        return needed < _core.free_memory()

    def given_by_model(self, names: list[str]) -> frozenset[str]:
        """Those whose values do not come from a folder."""
        return frozenset(n for n in names if n in self.slots and self.slots[n] not in self._loads)

    def supplied_names(self) -> list[str]:
        has_state = [n for n in self._optimizer_shapes if self.optimizers.state_of(n) is not None]
        return [*self.slots, *has_state]

    @unguarded()
    def supply(self, name: str, first: int, count: int) -> torch.Tensor:
        if first == 0 or self._latest is None or self._latest[0] != name:
            self._latest = None
            self._latest = name, self._whole(name).detach().reshape(-1)
        flat = self._latest[1]
        if first + count == len(flat):
            self._latest = None
        return flat[first : first + count].cpu().contiguous()

    def _whole(self, name: str) -> torch.Tensor:
        if name not in self.slots:
            return self.optimizers.state_of(name)
        slot = self.slots[name]
        values = self._loads[slot]() if slot in self._loads else slot.values
        return values.bfloat16() if name in self._narrow else values

    def note_step(self) -> None:
        self._has_stepped = True
        self.stale |= self._trained
        self.is_optimizer_stale = bool(self._optimizer_shapes)
        self._guard_stale_tensors()

    def note_restore(self) -> None:
        self.stale |= {name for name, slot in self.slots.items() if slot.is_saved}
        self.note_step()

    def give_up(self) -> None:
        """Nothing newer than what the model has exists any more."""
        self._note_fresh(set(self.stale))
        self.is_optimizer_stale = False

    def _guard_stale_tensors(self) -> None:
        if self._fetch is None or len(self._guarded) == len(self.stale):
            return
        for name in self.stale - self._guarded.keys():
            self._marks[name].relax()
            self._guarded[name] = self.slots[name].tensor
            mark_stale(self._guarded[name], BeforeReading(functools.partial(self._fetch, name)))

    def _note_fresh(self, names: set[str]) -> None:
        self.stale -= names
        for name in names & self._guarded.keys():
            mark_fresh(self._guarded.pop(name))

    @unguarded()
    def check_can_follow(self) -> None:
        if any(o.state is not state or state.has_changed() for o, state in self._guarded_states):
            refuse_loading()
        for slot, requires_grad in self._flags:
            if slot.tensor.requires_grad != requires_grad:
                raise ValueError(
                    f"requires_grad of '{slot.name}' has changed, which a job cannot follow;"
                    " compile again"
                )

    @unguarded()
    def take_changes(self) -> list[str]:
        """The tensors that the script has changed, and that the workers must get."""
        changed = [mark.slot for mark in self._marks.values() if mark.has_changed()]
        for slot in changed:
            if slot.tensor.shape != slot.shape:
                raise ValueError(f"the shape of '{slot.name}' has changed; compile again")
            if slot.name in self._narrow and not slot.values.bfloat16().float().equal(
                slot.values.float()
            ):
                raise ValueError(
                    f"the job keeps the frozen '{slot.name}' in bfloat16, which would round its new"
                    " values; compile again"
                )
            if slot.name in self.stale:
                raise ValueError(
                    f"'{slot.name}' was changed while the workers had newer values; call"
                    " model.state_dict() before such a change, which fetches them"
                )
        for slot in changed:
            self._loads.pop(slot, None)
            self._marks[slot.name] = Mark(slot)
        return [slot.name for slot in changed]

    @unguarded()
    def forget_lost_changes(self, names: set[str] | None = None) -> None:
        """Those that the script has made to older values than the workers'."""
        for name in self.stale if names is None else names:
            if self._marks[name].has_changed():
                log.warning("a change to an older value of '%s' is overwritten", name)
                self._marks[name] = Mark(self.slots[name])

    def is_rounded(self) -> bool:
        """Whether the model gets the trained weights in 16 bits, now that they have changed."""
        narrow = any(self.saved_dtype(self.slots[name]) in NARROW_FLOATS for name in self._trained)
        return narrow and self._has_stepped

    def saved_dtype(self, slot: Slot) -> torch.dtype:
        return widened(slot.tensor.dtype) if self._widens else slot.tensor.dtype

    def fetch(self, read: Reader, slots: list[Slot]) -> dict[str, torch.Tensor]:
        """New tensors with the workers' values."""
        tensors = {
            slot.name: torch.empty(slot.shape, dtype=self.saved_dtype(slot)) for slot in slots
        }
        fill(read, tensors)
        return tensors

    @unguarded()
    def pull_weights(self, read: Reader, only: str | None = None) -> None:
        names = set(self.stale) if only is None else self.stale & {only}
        if not names:
            return
        self.forget_lost_changes(names)
        self._widen()
        try:
            own = {name: self.slots[name].tensor.data for name in names}
            targets = {n: t if t.is_contiguous() else t.contiguous() for n, t in own.items()}
            fill(read, targets)
            for name, tensor in own.items():
                if tensor is not targets[name]:
                    tensor.copy_(targets[name])
            self._note_fresh(names)
        finally:
            self._marks |= {name: Mark(self.slots[name], is_thorough=True) for name in names}

    def _widen(self) -> None:
        if not self._widens:
            return
        for slot in self.state.slots:
            if slot.tensor.dtype in NARROW_FLOATS and (
                slot.places[0][1] or slot.name in self._trained
            ):
                is_unchanged = slot.name in self._marks and not self._marks[slot.name].has_changed()
                slot.tensor.data = slot.tensor.data.float()
                if is_unchanged:
                    self._marks[slot.name] = Mark(slot)
        config: Any = getattr(self.state.model, "config", None)
        if getattr(config, "dtype", None) in NARROW_FLOATS:
            config.dtype = torch.float32

    def pull_optimizer(self, read: Reader) -> None:
        if not self.is_optimizer_stale:
            return
        tensors = {name: torch.empty(shape) for name, shape in self._optimizer_shapes.items()}
        fill(read, tensors)
        steps = tensors.pop(STEPS, None)
        while tensors:
            self.optimizers.set_state(*tensors.popitem())
        if steps is not None:
            self.optimizers.set_steps(int(steps))
        self.is_optimizer_stale = False

    def guard(
        self, before_model: Callable[..., None], before_optimizer: Callable[[], None]
    ) -> None:
        """Has those run before a script reads the model or an optimizer.

        The first may be given the name of the one tensor that is needed.
        """
        self._hooks += _forbidden.pop(self.state.model, [])
        self.unguard()
        self._add_hooks(before_model, before_optimizer)
        self._fetch = before_model
        self._guard_stale_tensors()
        for optimizer in self.optimizers.optimizers:
            optimizer.state = GuardedState(optimizer.state, BeforeReading(before_optimizer))
            self._guarded_states.append((optimizer, optimizer.state))

    def _add_hooks(
        self, before_model: Callable[[], None], before_optimizer: Callable[[], None]
    ) -> None:
        for module in self.state.model.modules():
            hook = BeforeReading(before_model)
            self._hooks += [
                module.register_forward_pre_hook(hook, prepend=True),
                module.register_state_dict_pre_hook(hook),
                module._register_load_state_dict_pre_hook(hook),
            ]
            # A copy is made in this order, and so meets the hook before the weights.
            vars(module)["_parameters"] = vars(module).pop("_parameters")
        for optimizer in self.optimizers.optimizers:
            self._hooks.append(
                optimizer.register_state_dict_pre_hook(BeforeReading(before_optimizer))
            )
            self._hooks.append(optimizer.register_load_state_dict_pre_hook(refuse_loading))

    def forbid(self, message: str) -> None:
        """Makes it an error to read the model or an optimizer, until the model's next launch."""

        def refuse() -> None:
            raise RuntimeError(message)

        self._add_hooks(refuse, refuse)
        _forbidden[self.state.model] = self._hooks

    def unguard(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        self._fetch = None
        while self._guarded:
            mark_fresh(self._guarded.popitem()[1])
        for optimizer, state in self._guarded_states:
            if optimizer.state is state:
                optimizer.state = state.table
        self._guarded_states = []


def refuse_loading(*_: object) -> None:
    raise ValueError(
        "a job cannot follow a new state of its optimizer; change that before the launch"
    )


def fill(read: Reader, tensors: dict[str, torch.Tensor]) -> None:
    total = sum(tensor.numel() for tensor in tensors.values())
    with Progress("Fetching the state", total) as progress:

        def write(name: str, first: int, piece: torch.Tensor) -> None:
            if name in tensors:
                tensors[name].view(-1)[first : first + len(piece)] = piece
                progress.advance(len(piece))

        read(list(tensors), write)
