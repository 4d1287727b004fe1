#!/usr/bin/env python3
"""Writes FOLDER/model.onnx for a Hugging Face text model, without loading its weights.

The result is standard ONNX. Each weight is a byte range of one of the folder's safetensors files,
under the name that from_pretrained expects. With only config.json, the result can be compiled and
explained, but not run. Needs torch, transformers and onnxscript.
"""

import argparse
import inspect
import json
import sys
from pathlib import Path
from typing import Any

import onnx_ir as ir
import safetensors
import torch
import transformers
from torch.nn.modules.module import register_module_parameter_registration_hook

FLOAT_TYPES = {"F32": ir.DataType.FLOAT, "F16": ir.DataType.FLOAT16, "BF16": ir.DataType.BFLOAT16}
# Offsets into an absent shard are unknown, and a guess would load the wrong bytes once it arrives.
# So such weights point at a file that never exists, and a run's error shows its name.
NO_FILE = "weights-were-absent-so-export-again"
PREFIX = "model."  # What Wrapper puts before every name.


class ExportError(Exception):
    pass


class Wrapper(torch.nn.Module):
    """Gives a transformers model positional inputs, no cache and one output."""

    def __init__(self, model: Any, inputs: list[str]) -> None:
        super().__init__()
        self.model, self.inputs = model, inputs

    def forward(self, *tensors: Any) -> Any:
        return self.model(**dict(zip(self.inputs, tensors, strict=True)))[0]


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise ExportError(f"{path} is not JSON: {error}") from error


def shard_paths(folder: Path) -> list[Path]:
    """The files that hold the weights, whether or not they are there."""
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if index.exists() and not single.exists():
        names = set(read_json(index).get("weight_map", {}).values())
        if not names or any(Path(name).name != name for name in names):
            raise ExportError(f"{index} needs a weight_map that names files in its own folder")
        return [folder / name for name in sorted(names)]
    if not single.exists() and any(folder.glob("pytorch_model*.bin")):
        raise ExportError(
            f"{folder} has its weights as .bin files; download its safetensors files, or write "
            "them with from_pretrained and save_pretrained"
        )
    return [single]


def read_shard(path: Path) -> dict[str, Any]:
    """A reference to the bytes of each float tensor. It reads only the header."""
    try:
        safetensors.safe_open(path, "numpy")  # Checks the header, also against the file's size.
    except safetensors.SafetensorError as error:
        raise ExportError(
            f"{path} is cut short, damaged or a Git LFS pointer; download it again ({error})"
        ) from error
    with path.open("rb") as file:
        size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(size))
    tensors = {}
    for name, entry in header.items():
        if name != "__metadata__" and entry["dtype"] in FLOAT_TYPES:
            begin, end = entry["data_offsets"]
            tensors[name] = ir.ExternalTensor(
                path.name,
                8 + size + begin,
                end - begin,
                FLOAT_TYPES[entry["dtype"]],
                shape=ir.Shape(entry["shape"]),
                name=name,
            )
    return tensors


def read_config(folder: Path) -> Any:
    path = folder / "config.json"
    if not path.is_file():
        raise ExportError(f"{path} does not exist; give the folder of a downloaded model")
    fields = read_json(path)
    if fields.get("model_type") not in transformers.CONFIG_MAPPING:
        raise ExportError(f"{path}: transformers knows no model_type {fields.get('model_type')!r}")
    if "quantization_config" in fields:
        raise ExportError(f"{path} describes a quantized model; use one with float weights")
    return transformers.CONFIG_MAPPING[fields["model_type"]].from_dict(fields)


def build_model(config: Any) -> Any:
    """The model in float32, with real buffers and with parameters that take no memory."""
    config.use_cache = False
    named = getattr(transformers, (config.architectures or [""])[0], None)
    build = named._from_config if named else transformers.AutoModelForCausalLM.from_config

    def without_values(_module: Any, _name: str, parameter: Any) -> Any:
        return None if parameter.is_meta else torch.nn.Parameter(parameter.to("meta"))

    with register_module_parameter_registration_hook(without_values):
        model = build(config, dtype=torch.float32)
    if model.main_input_name != "input_ids" or config.is_encoder_decoder:
        raise ExportError(
            f"{type(model).__name__} does not take one sequence of tokens; export it with "
            "torch.onnx.export, as docs/models.md shows"
        )
    return model


def trace(model: Any, args: argparse.Namespace) -> Any:
    shapes: dict[str, tuple[int, ...]] = {"input_ids": (2, args.seq)}
    if args.attention_mask:
        shapes["attention_mask"] = (2, args.seq)
    if args.labels:
        if "labels" not in inspect.signature(model.forward).parameters:
            raise ExportError(f"{type(model).__name__} has no loss of its own; leave out --labels")
        per_row = type(model).__name__.endswith("ForSequenceClassification")
        shapes["labels"] = (2,) if per_row else (2, args.seq)
    # PyTorch does not mix devices, so the buffers join the parameters while it traces.
    buffers = dict(model.named_buffers(remove_duplicate=False))
    try:
        onnx_model = torch.onnx.export(
            Wrapper(model.to("meta"), list(shapes)).train(args.dropout),
            tuple(torch.zeros(shape, dtype=torch.long, device="meta") for shape in shapes.values()),
            input_names=list(shapes),
            output_names=["loss" if args.labels else "logits"],
            dynamic_shapes=(tuple({0: "batch"} for _ in shapes),),
            dynamo=True,
            optimize=False,
            verbose=False,
        ).model
    except torch.onnx.OnnxExporterError as error:
        cause = error.__cause__ or error
        raise ExportError(f"PyTorch cannot export {type(model).__name__}: {cause}") from error
    for name, value in onnx_model.graph.initializers.items():
        if name.removeprefix(PREFIX) in buffers:
            value.const_value = ir.tensor(buffers[name.removeprefix(PREFIX)], name=name)
    return onnx_model


def find_stored(model: Any, names: list[str], stored: dict[str, Any]) -> Any:
    """The checkpoint's tensor for a weight with these names. A tied weight has several."""
    base = model.base_model_prefix + "."
    for name in names:
        older = name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")
        for spelling in (name, older):
            for key in (spelling, spelling.removeprefix(base), base + spelling):
                if key in stored:
                    return stored[key]
    raise ExportError(
        f"the checkpoint has no tensor of 16- or 32-bit floats for {names[0]}, which "
        f"{type(model).__name__} needs; write one with from_pretrained and save_pretrained"
    )


def absent_tensor(value: Any, stored_type: Any) -> Any:
    types = {torch.float16: ir.DataType.FLOAT16, torch.bfloat16: ir.DataType.BFLOAT16}
    dtype = types.get(stored_type, ir.DataType.FLOAT)
    return ir.ExternalTensor(NO_FILE, None, None, dtype, shape=value.shape, name=value.name)


def replace_initializer(graph: Any, value: Any, name: str, tensor: Any) -> None:
    if tensor.shape != value.shape:
        raise ExportError(
            f"{name} has the shape {tensor.shape} in the checkpoint, but config.json gives it "
            f"{value.shape}"
        )
    if tensor.dtype != value.dtype:
        cast = ir.node("Cast", [None], {"to": int(value.dtype)}, name=f"widen.{name}")
        cast.outputs[0].name = f"{name}.float32"
        value.replace_all_uses_with(cast.outputs[0])
        cast.replace_input_with(0, value)
        graph.insert_before(graph[0], cast)
        value.dtype = tensor.dtype
    value.name, value.const_value = name, tensor
    graph.register_initializer(value)


def attach_weights(graph: Any, model: Any, stored: dict[str, Any] | None, dtype: Any) -> None:
    state = model.state_dict(keep_vars=True)
    names_of: dict[int, list[str]] = {}
    for name, tensor in state.items():
        names_of.setdefault(id(tensor), []).append(name)
    # All leave before any returns, since one weight's new name may be another's old one.
    values = [v for name, v in graph.initializers.items() if name.removeprefix(PREFIX) in state]
    for value in values:
        del graph.initializers[value.name]
    for value in values:
        names = names_of[id(state[value.name.removeprefix(PREFIX)])]
        if value.dtype != ir.DataType.FLOAT:
            tensor = value.const_value
        elif stored is None:
            tensor = absent_tensor(value, dtype)
        else:
            tensor = find_stored(model, names, stored)
        replace_initializer(graph, value, names[0], tensor)


def save(onnx_model: Any, path: Path) -> None:
    for node in onnx_model.graph:  # The other keys hold stack traces.
        for key in set(node.metadata_props) - {"namespace", "pkg.torch.onnx.fx_node"}:
            del node.metadata_props[key]
    draft = path.with_name(path.name + ".tmp")
    draft.write_bytes(ir.to_proto(onnx_model).SerializeToString())
    draft.replace(path)


def export(args: argparse.Namespace) -> Path:
    config = read_config(args.folder)
    longest = getattr(config, "max_position_embeddings", None) or args.seq
    if not 1 <= args.seq <= longest:
        raise ExportError(f"--seq must be from 1 to the model's {longest} positions")
    shards = shard_paths(args.folder)
    absent = [path for path in shards if not path.exists()]
    stored = None
    if absent:
        print(
            f"warning: {absent[0]} is absent, so the model can be compiled but not run; export it "
            "again when the weights are there",
            file=sys.stderr,
        )
    else:
        stored = {name: tensor for path in shards for name, tensor in read_shard(path).items()}
    stored_type = config.dtype
    model = build_model(config)
    onnx_model = trace(model, args)
    attach_weights(onnx_model.graph, model, stored, stored_type)
    path: Path = args.folder / "model.onnx"
    save(onnx_model, path)
    return path


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds config.json and the safetensors files")
    parser.add_argument("--seq", type=int, required=True, help="tokens in a row")
    parser.add_argument("--attention-mask", action="store_true", help="add that input, for padding")
    parser.add_argument("--labels", action="store_true", help="take labels, and output the loss")
    parser.add_argument("--dropout", action="store_true", help="keep the model's dropout")
    try:
        print(export(parser.parse_args()))
    except (ExportError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
