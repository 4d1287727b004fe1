"""Reads and writes the weights of a Hugging Face folder, a tensor or a shard at a time."""

import copy
import functools
import json
import os
import re
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from pipeshard.state import ModelState, Slot

SHARD_BYTES = 1 << 30
SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
# What peft puts into the names of the model that it adapts.
PEFT_PARTS = re.compile(
    r"^base_model\.model\.|base_layer\.|original_module\.|modules_to_save\.\w+\."
)

Load = Callable[[], torch.Tensor]


def files_of(folder: Path) -> list[Path]:
    if (folder / SINGLE).is_file():
        return [folder / SINGLE]
    if not (folder / INDEX).is_file():
        raise ValueError(f"{folder} has neither {SINGLE} nor {INDEX}")
    names = json.loads((folder / INDEX).read_text(encoding="utf-8-sig"))["weight_map"].values()
    return [folder / name for name in sorted(set(names))]


def load_tensor(path: Path, key: str) -> torch.Tensor:
    with safetensors.safe_open(path, "pt") as file:
        return file.get_tensor(key)


def stored_shapes(folder: Path) -> dict[str, tuple[Path, list[int]]]:
    found: dict[str, tuple[Path, list[int]]] = {}
    for path in files_of(folder):
        try:
            with safetensors.safe_open(path, "pt") as file:
                found |= {key: (path, file.get_slice(key).get_shape()) for key in file.keys()}  # noqa: SIM118
        except (OSError, safetensors.SafetensorError) as error:
            raise ValueError(f"{path} is missing, cut short or damaged: {error}") from None
    return found


class FolderReader:
    """Finds the model's tensors in a folder, under transformers' own renamings and fusions."""

    def __init__(self, folder: Path, state: ModelState) -> None:
        is_adapted = hasattr(state.model, "peft_config")
        self._base: Any = state.model.get_base_model() if is_adapted else state.model
        names = {
            slot: [PEFT_PARTS.sub("", name) if is_adapted else name for name in slot.names]
            for slot in state.variables()
            if slot.is_saved
        }
        wanted = {name: slot for slot in names for name in names[slot]}
        found = self._find(stored_shapes(folder), wanted)
        self.loads: dict[Slot, Load] = {}
        for slot, own in names.items():
            if (name := next((name for name in own if name in found), None)) is not None:
                self.loads[slot] = found[name]
        if not self.loads:
            raise ValueError(
                f"{folder} has none of the model's weights, such as '{next(iter(wanted))}'"
            )

    def _find(
        self, stored: dict[str, tuple[Path, list[int]]], wanted: dict[str, Slot]
    ) -> dict[str, Load]:
        found: dict[str, Load] = {}
        fusions: dict[str, tuple[Any, list[tuple[str, str, Load]]]] = {}
        for key, name, converter, pattern in self._renamed(list(stored), wanted):
            path, shape = stored[key]
            load = functools.partial(load_tensor, path, key)
            if converter is not None:
                fusions.setdefault(name, (converter, []))[1].append((key, pattern, load))
            elif shape != list(wanted[name].shape):
                raise ValueError(
                    f"{path} has '{key}' as {shape}, and the model as {list(wanted[name].shape)}"
                )
            else:
                found[name] = load
        for name, (converter, parts) in fusions.items():
            first, *others = converter.target_patterns
            for target in [name, *(name.replace(first, other) for other in others)]:
                found[target] = functools.partial(self._fuse, converter, name, parts, target)
        return found

    def _renamed(self, keys: list[str], wanted: dict[str, Slot]) -> list[tuple[str, str, Any, Any]]:
        """For each key that the model has a use for: its name there, and how it is converted."""
        if not hasattr(self._base, "base_model_prefix"):
            return [(key, key, None, None) for key in keys if key in wanted]
        from transformers import conversion_mapping
        from transformers import core_model_loading as loading

        mapping = conversion_mapping.get_model_conversion_mapping(self._base)
        renamings = [each for each in mapping if isinstance(each, loading.WeightRenaming)]
        converters = [each for each in mapping if isinstance(each, loading.WeightConverter)]
        by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
        renamed = []
        for key in sorted(keys, key=loading.dot_natural_key):
            prefix = self._base.base_model_prefix
            name, pattern = loading.rename_source_key(key, renamings, converters, prefix, wanted)
            if name in wanted:
                renamed.append((key, name, by_pattern.get(pattern), pattern))
            elif key in wanted:
                renamed.append((key, key, None, None))
        return renamed

    def _fuse(
        self, converter: Any, name: str, parts: list[tuple[str, str, Load]], target: str
    ) -> torch.Tensor:
        converter = copy.deepcopy(converter)
        for key, pattern, load in parts:
            converter.add_tensor(name, key, pattern, load)
        fused = converter.convert(name, model=self._base, config=self._base.config)[target]
        return fused[0] if isinstance(fused, list) else fused


def check_writable(folder: Path) -> None:
    existing = next(path for path in [folder, *folder.parents] if path.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise ValueError(f"save={folder} cannot be written, since {existing} is no writable folder")


def shards_of(dtypes: dict[Slot, torch.dtype]) -> list[list[Slot]]:
    shards: list[list[Slot]] = []
    room = 0
    for slot, dtype in dtypes.items():
        size = slot.shape.numel() * dtype.itemsize
        if not shards or size > room:
            shards.append([])
            room = SHARD_BYTES
        shards[-1].append(slot)
        room -= size
    return shards


def write_weights(
    folder: Path,
    dtypes: dict[Slot, torch.dtype],
    fetch: Callable[[list[Slot]], dict[str, torch.Tensor]],
) -> None:
    shards = shards_of(dtypes)
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        name = f"model-{number:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else SINGLE
        safetensors.torch.save_file(fetch(shard), folder / name, metadata={"format": "pt"})
        weight_map |= {slot.name: name for slot in shard}
    if len(shards) > 1:
        total = sum(slot.shape.numel() * dtype.itemsize for slot, dtype in dtypes.items())
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        (folder / INDEX).write_text(json.dumps(index, indent=2))


def write_folder(
    folder: Path,
    state: ModelState,
    dtypes: dict[Slot, torch.dtype],
    fetch: Callable[[list[Slot]], dict[str, torch.Tensor]],
) -> None:
    """An adapted model gets a folder of its adapter. Nothing is replaced before all is written."""
    model: Any = state.model
    folder.mkdir(parents=True, exist_ok=True)
    draft = Path(tempfile.mkdtemp(prefix=".draft-", dir=folder))
    try:
        if hasattr(model, "peft_config"):
            own = [
                s
                for s in dtypes
                if s.kind.name == "TRAINED"
                or model.base_model.prefix in s.name
                or ".modules_to_save." in s.name
            ]
            tensors = fetch(own)
            by_any_name = {name: tensors[slot.name] for slot in own for name in slot.names}
            model.save_pretrained(draft, state_dict=by_any_name)
        else:
            write_weights(draft, dtypes, fetch)
            write_config(draft, model, dtypes)
        publish(draft, folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def write_config(folder: Path, model: Any, dtypes: dict[Slot, torch.dtype]) -> None:
    if not hasattr(getattr(model, "config", None), "save_pretrained"):
        return
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    # from_pretrained rounds to this type.
    floats = [dtype for dtype in dtypes.values() if dtype.is_floating_point]
    config.dtype = max(floats, key=lambda dtype: dtype.itemsize)
    config.save_pretrained(folder)
    if getattr(model, "generation_config", None) is not None:
        model.generation_config.save_pretrained(folder)


def publish(draft: Path, folder: Path) -> None:
    """Weights of an earlier save would hide the new ones, or be taken for them."""
    written = {path.name for path in draft.iterdir()}
    for name in written:
        os.replace(draft / name, folder / name)
    if written & {SINGLE, INDEX}:
        shards = folder.glob("model-?????-of-?????.safetensors")
        for path in [folder / SINGLE, folder / INDEX, *shards]:
            if path.name not in written:
                path.unlink(missing_ok=True)
