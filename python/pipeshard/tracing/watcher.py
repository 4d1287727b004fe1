"""Sees each of a model's calls of PyTorch while it is exported, for what the export loses."""

import sys
import sysconfig
from collections import OrderedDict
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any

import torch
import torch.fx.traceback
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._pytree import tree_map_only

from pipeshard._core import StateKind
from pipeshard.errors import UnsupportedError
from pipeshard.state import ModelState, Slot, widened
from pipeshard.tracing.gradients import with_hook
from pipeshard.tracing.markers import ops
from pipeshard.tracing.patches import PARAMETER_MARK
from pipeshard.tracing.recurrent import RECURRENT_CALLS, layer_by_layer

NOT_THE_USERS = (
    str(Path(torch.__file__).parent) + "/",
    str(Path(__file__).parent.parent) + "/",
    sysconfig.get_path("stdlib") + "/contextlib",
)
REFUSED_CALLS = {
    torch.Tensor.backward: "it calls backward itself",
    torch.autograd.backward: "it calls backward itself",
    torch.autograd.grad: "it takes a gradient itself",
    torch.Tensor.retain_grad: "retain_grad would leave the gradient empty",
}
PACKED = "a packed sequence has a shape that depends on the data; keep the padding, and mask it"
CONVERSIONS = (torch.Tensor.to, torch.Tensor.type_as, torch.Tensor.float, torch.Tensor.cpu)


def frames_from(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def users_line() -> tuple[str, int]:
    for frame in frames_from(sys._getframe(1)):
        if not frame.f_code.co_filename.startswith(NOT_THE_USERS):
            return frame.f_code.co_filename, frame.f_lineno
    return "", 0


def converts_nothing(
    function: object, arguments: tuple[Any, ...], keywords: dict[str, Any], returned: Any
) -> bool:
    """Eager PyTorch then returns the tensor itself, as in `self.table = self.table.to(device)`."""
    return (
        function in CONVERSIONS
        and returned.dtype == arguments[0].dtype
        and not any(each is True for each in (*arguments, keywords.get("copy")))
    )


class Watcher(torch.overrides.TorchFunctionMode):
    """Gives the model float32 stand-ins for its state, and notes the source line of each call."""

    def __init__(self, state: ModelState, batch: torch.Tensor, anchor: torch.Tensor) -> None:
        super().__init__()
        self.refusals: list[tuple[str, tuple[str, int]]] = []
        self.stand_ins: dict[Slot, torch.Tensor] = {}
        self._state, self._batch, self._anchor = state, batch, anchor
        self._ids_of_stand_ins: set[int] = set()
        # By id. They keep their tensors alive.
        self._chances: dict[int, torch.Tensor] = {}
        self._certain: dict[int, tuple[torch.Tensor, bool]] = {}
        self._assigned: dict[int, torch.Tensor] = {}  # To the `.data` of stand-ins.
        self._blocked: set[int] = set()  # Stand-ins whose requires_grad the model has turned off.

    def refuse(self, reason: str) -> None:
        self.refusals.append((reason, users_line()))

    def add_stand_in(self, slot: Slot, original: torch.Tensor) -> torch.Tensor:
        anchor = self._anchor if original.requires_grad else None
        with torch.enable_grad():
            tensor = ops.state(self._batch, anchor, slot.name, slot.shape, widened(slot.dtype))
            hooks = original._backward_hooks if slot.kind == StateKind.TRAINED else None
            for hook in (hooks or {}).values():
                tensor = with_hook(tensor, hook, self)
        setattr(tensor, PARAMETER_MARK, isinstance(original, torch.nn.Parameter))
        self.stand_ins[slot] = tensor
        self._ids_of_stand_ins.add(id(tensor))
        return tensor

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        arguments: tuple[Any, ...] = (),
        keywords: dict[str, Any] | None = None,
    ) -> Any:
        keywords = keywords or {}
        if function in REFUSED_CALLS:
            self.refuse(REFUSED_CALLS[function])
            return tree_map_only(torch.Tensor, torch.zeros_like, arguments[1:2] or None)
        if function in (torch.Tensor.requires_grad_, torch.Tensor.requires_grad.__set__):
            return self._set_requires_grad(*arguments, **keywords)
        if function == torch.Tensor.data.__set__:
            return self._assign(*arguments)
        if function is torch._pack_padded_sequence:
            raise UnsupportedError([PACKED])
        given = arguments
        with torch.fx.traceback.annotate({"line": users_line()}):
            arguments, keywords = tree_map_only(torch.Tensor, self._traced, (arguments, keywords))
            if function == torch.Tensor.register_hook:
                ops.rebind(arguments[0], with_hook(arguments[0], arguments[1], self))
                return torch.utils.hooks.RemovableHandle(OrderedDict())
            if function == torch.Tensor.data.__get__:
                return arguments[0].detach()
            if function == torch.Tensor.__bool__ and id(arguments[0]) in self._certain:
                return self._certain[id(arguments[0])][1]
            if function in RECURRENT_CALLS:
                return layer_by_layer(function, *arguments, **keywords)
            returned = function(*arguments, **keywords)
        if converts_nothing(function, arguments, keywords, returned):
            return given[0]
        self._note_chance(function, arguments, returned)
        return returned

    def _assign(self, tensor: torch.Tensor, values: torch.Tensor) -> None:
        """Earlier views of the tensor keep their values, so it stands for other memory from now."""
        if not isinstance(tensor, FakeTensor):
            tensor = self._stand_in_of(tensor)
        if id(tensor) not in self._ids_of_stand_ins or tensor.requires_grad:
            return self.refuse("it assigns to .data; build a new tensor instead")
        self._assigned[id(tensor)] = self._traced(values).detach()
        return None

    def write_back(self, replaced: dict[Slot, Any]) -> list[Slot]:
        """Turns assignments to state into writes in place. Returns those that cannot be."""
        assigned = {s: t for s, t in self.stand_ins.items() if id(t) in self._assigned} | replaced
        fitting = {
            slot: new.detach().clone()
            for slot, new in assigned.items()
            if isinstance(new, torch.Tensor)
            and slot.kind != StateKind.TRAINED
            and (new.shape, new.dtype) == (slot.shape, widened(slot.dtype))
        }
        self._assigned.clear()
        with torch.no_grad():
            for slot, new in fitting.items():
                self.stand_ins[slot].copy_(new)
        return [slot for slot in assigned if slot not in fitting]

    def count_writes(self) -> int:
        return sum(tensor._version for tensor in self.stand_ins.values())

    def _note_chance(self, function: object, arguments: tuple[Any, ...], returned: Any) -> None:
        """As in `if torch.rand([]) < layerdrop`, which is no branch at a rate of 0."""
        if function is torch.rand:
            self._chances[id(returned)] = returned
        elif (
            function in (torch.Tensor.lt, torch.Tensor.__lt__) and id(arguments[0]) in self._chances
        ):
            rate = arguments[-1]
            if isinstance(rate, int | float) and not 0 < rate < 1 and arguments[0]._version == 0:
                self._certain[id(returned)] = returned, rate > 0

    def _stand_in_of(self, tensor: torch.Tensor) -> torch.Tensor:
        slot = self._state.slot_of(tensor)
        return self.stand_ins[slot] if slot in self.stand_ins else self.add_stand_in(slot, tensor)

    def _traced(self, tensor: torch.Tensor) -> torch.Tensor:
        if not isinstance(tensor, FakeTensor):
            tensor = self._stand_in_of(tensor)
        if id(tensor) in self._assigned:
            return self._assigned[id(tensor)]
        return tensor.detach() if id(tensor) in self._blocked else tensor

    def _set_requires_grad(self, tensor: torch.Tensor, requires_grad: bool = True) -> torch.Tensor:
        if not isinstance(tensor, FakeTensor):
            tensor = self._traced(tensor)
        if id(tensor) in self._ids_of_stand_ins:
            (self._blocked.discard if requires_grad else self._blocked.add)(id(tensor))
        elif tensor.requires_grad != requires_grad:
            tensor.requires_grad_(requires_grad)
        return tensor
