"""Values for tensors on the meta device, from the code by which their model initializes them."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from pipeshard.state import ModelState, Slot, widened


def initializers_of(model: torch.nn.Module, name: str) -> Iterator[Callable[[], object]]:
    """What may initialize the tensor of that name, the most specific first."""
    steps = name.split(".")[:-1]
    modules: list[Any] = [model.get_submodule(".".join(steps[:n])) for n in range(len(steps) + 1)]
    adapted = [module for module in modules if hasattr(module, "reset_lora_parameters")]
    if adapted and ".lora_" in name:
        adapter = next(step for step in name.split(".") if step in model.peft_config)
        method = model.peft_config[adapter].init_lora_weights
        if method in (True, "gaussian"):
            yield functools.partial(adapted[-1].reset_lora_parameters, adapter, method)
        if method is not False:
            return
    else:
        owners = [module for module in modules if hasattr(type(module), "_init_weights")]
        if owners:  # transformers may initialize a tensor with any module around it.
            yield from (functools.partial(owners[-1]._init_weights, m) for m in reversed(modules))
    if hasattr(modules[-1], "reset_parameters"):
        yield modules[-1].reset_parameters


def initialize(state: ModelState, slots: list[Slot]) -> None:
    """Sets `made` of each. The model's other tensors are hidden, so that none is overwritten."""
    hidden = {slot: like(slot, "meta") for slot in state.slots if not slot.tensor.is_meta}
    with state.swapped(hidden), torch.no_grad():
        for slot in slots:
            slot.made = make(state, slot)


def like(slot: Slot, device: str) -> torch.Tensor:
    tensor = torch.empty(slot.shape, dtype=widened(slot.dtype), device=device)
    is_parameter = isinstance(slot.tensor, torch.nn.Parameter)
    return torch.nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor


def make(state: ModelState, slot: Slot) -> torch.Tensor:
    for initializer in initializers_of(state.model, slot.name) if slot.places[0][1] else ():
        blank = like(slot, "cpu")
        version = blank.fill_(torch.nan if blank.is_floating_point() else 0)._version
        with state.swapped({slot: blank}):
            initializer()
            made = slot.tensor.detach()
        # The versions count the writes: a later one, as in the model's __init__, is unknown.
        is_layers_own = getattr(initializer, "__name__", "") == "reset_parameters"
        if made.is_meta or (is_layers_own and made._version - version < slot.tensor._version):
            continue
        if not made.isnan().any() if made.is_floating_point() else made._version != version:
            return made
    raise ValueError(
        f"'{slot.name}' is on the meta device, and neither a file nor the model's own"
        " initialization has values for it; create it on the CPU"
    )
