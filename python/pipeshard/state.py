"""The tensors of a model that outlive a step, under the names by which a plan knows them."""

import contextlib
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import torch

from pipeshard._core import StateKind
from pipeshard.batch import NARROW_FLOATS

# A buffer that is no larger, and that no file of weights has, becomes part of the program.
MOST_CONSTANT_ELEMENTS = 1 << 16


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def widened(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in NARROW_FLOATS else dtype


def quantized_part_of(model: torch.nn.Module) -> str | None:
    for path, module in model.named_modules():
        weights = module.parameters(recurse=False)
        if vars(module).get("is_quantized") or any(hasattr(w, "quant_state") for w in weights):
            return path or type(module).__name__
    return None


@dataclass(eq=False)
class Slot:
    """One tensor, which may be tied to several names."""

    names: list[str]
    # The tables of modules that hold it, with its keys. One outside the model has its own.
    places: list[tuple[dict[str, torch.Tensor], str]]
    kind: StateKind
    is_saved: bool
    shape: torch.Size = field(init=False)
    dtype: torch.dtype = field(init=False)
    made: torch.Tensor | None = None  # Values for one on the meta device, from its module's code.
    is_updated: bool = False  # An export has seen the model write to it.

    def __post_init__(self) -> None:
        self.shape, self.dtype = self.tensor.shape, self.tensor.dtype

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def tensor(self) -> torch.Tensor:
        table, key = self.places[0]
        return table[key]

    @property
    def values(self) -> torch.Tensor:
        return self.tensor.detach() if self.made is None else self.made

    @property
    def is_constant(self) -> bool:
        if self.dtype.is_complex:  # Devices hold no such state.
            return self.kind == StateKind.BUFFER
        is_small = self.shape.numel() <= MOST_CONSTANT_ELEMENTS
        return self.kind == StateKind.BUFFER and is_small and not (self.is_saved or self.is_updated)


class ModelState:
    def __init__(self, model: torch.nn.Module, optimized: Iterable[torch.Tensor]) -> None:
        self.model = model
        self.slots: list[Slot] = []
        self._by_id: dict[int, tuple[torch.Tensor, Slot]] = {}  # It keeps the id from being reused.
        self._optimized = {id(tensor): tensor for tensor in optimized}
        for path, module in model.named_modules(remove_duplicate=False):
            for table in (module._parameters, module._buffers):
                for key in [key for key, tensor in table.items() if tensor is not None]:
                    is_saved = key not in module._non_persistent_buffers_set
                    self._add(f"{path}.{key}" if path else key, table, key, is_saved)
        for tensor in self._optimized.values():
            self.slot_of(tensor)

    def slot_of(self, tensor: torch.Tensor) -> Slot:
        """A tensor outside the model, as the loss may hold one, gets a slot when it is met."""
        if id(tensor) not in self._by_id:
            self._add(f"outside.{len(self.slots)}", {"": tensor}, "", is_saved=False)
        return self._by_id[id(tensor)][1]

    def variables(self) -> list[Slot]:
        return [slot for slot in self.slots if not slot.is_constant]

    def has_narrow_weights(self) -> bool:
        return any(s.dtype in NARROW_FLOATS for s in self.slots if s.kind != StateKind.BUFFER)

    def refusals(self) -> Iterator[str]:
        if name := quantized_part_of(self.model):
            yield (
                f"the model is quantized, at '{name}'; load it in bfloat16 without a"
                ' quantization_config, and spread its frozen weights with stages or shard="zero3"'
            )
            return
        starts: dict[int, Slot] = {}
        for slot in self.slots:
            tensor = slot.tensor
            if torch.nn.parameter.is_lazy(tensor):
                yield f"'{slot.name}' is lazy; call the model once first"
            elif slot.kind == StateKind.BUFFER:
                continue
            elif type(tensor.data) is not torch.Tensor or tensor.layout != torch.strided:
                yield f"'{slot.name}' is a {type(tensor).__name__}; make it a plain, dense tensor"
            elif (tensor.is_floating_point() or tensor.is_complex()) and widened(
                slot.dtype
            ) != torch.float32:
                yield f"'{slot.name}' is {name_of(slot.dtype)}; use float32 or a 16-bit float"
            elif tensor._post_accumulate_grad_hooks:
                yield f"'{slot.name}' has a hook after its gradient's accumulation"
            elif tensor.data_ptr():
                twin = starts.setdefault(tensor.data_ptr(), slot)
                if twin is not slot and StateKind.TRAINED in (slot.kind, twin.kind):
                    yield f"'{slot.name}' and '{twin.name}' share memory; make them one Parameter"
        for path, module in self.model.named_modules():
            if module._backward_hooks or module._backward_pre_hooks:
                yield f"the module '{path}' has a backward hook; put one on a tensor instead"

    @contextlib.contextmanager
    def swapped(self, tensors: Mapping[Slot, torch.Tensor]) -> Iterator[None]:
        """Has the modules hold other tensors for a while."""
        places = [
            (table, key, table[key], new) for s, new in tensors.items() for table, key in s.places
        ]
        try:
            for table, key, _, new in places:
                table[key] = new
            yield
        finally:
            for table, key, old, _ in places:
                table[key] = old

    def _add(self, name: str, table: dict[str, torch.Tensor], key: str, is_saved: bool) -> None:
        tensor = table[key]
        if id(tensor) in self._by_id:
            slot = self._by_id[id(tensor)][1]
            slot.names.append(name)
            slot.places.append((table, key))
            return
        if id(tensor) in self._optimized and tensor.requires_grad:
            kind = StateKind.TRAINED
        else:
            kind = StateKind.FROZEN if isinstance(tensor, torch.nn.Parameter) else StateKind.BUFFER
        self.slots.append(Slot([name], [(table, key)], kind, is_saved))
        self._by_id[id(tensor)] = tensor, self.slots[-1]


class Mark:
    """Tells whether a slot's tensor has changed.

    A write through `.data` shows only in its bytes. A sample of them is compared, or all of them
    until a thorough mark relaxes.
    """

    SAMPLES = 61

    def __init__(self, slot: Slot, is_thorough: bool = False) -> None:
        self.slot = slot
        tensor = self._tensor = slot.tensor
        self._bytes = self._sample = memoryview(b"")
        if tensor.device.type == "cpu" and tensor.is_contiguous() and tensor.numel() > 0:
            elements = tensor.detach().view(-1, 1).view(torch.uint8)
            self._bytes = elements.numpy().data
            self._sample = elements[:: max(1, len(elements) // self.SAMPLES)].numpy().data
        self._seen = self._look()
        self._checksum = zlib.crc32(self._bytes) if is_thorough else None

    def has_changed(self) -> bool:
        if self.slot.tensor is not self._tensor or self._look() != self._seen:
            return True
        return self._checksum is not None and self._checksum != zlib.crc32(self._bytes)

    def relax(self) -> None:
        self._checksum = None

    def _look(self) -> tuple[int, int, bytes]:
        version = 0 if self._tensor.is_inference() else self._tensor._version
        return version, self._tensor.data_ptr(), self._sample.tobytes()
