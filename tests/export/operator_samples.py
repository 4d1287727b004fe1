"""Compares the values and gradients of PyTorch's own operator samples with the program's.

    operator_samples.py build/bin/pipeshard [OPERATOR ...]

Each sample is also moved to ties, bounds and extremes. It prints what differs or is refused. It
needs torch, onnxscript, expecttest and hypothesis, so CI does not run it.
"""

import collections
import json
import logging
import random
import re
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import onnx
import torch
from safetensors.torch import load_file, save_file
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

RANDOM = re.compile("dropout|rrelu|normal$|fractional|multi_head|scaled_dot_product|lowrank")
MOST_SAMPLES = 7
RATE = 1024
NO_ANSWER = "not compared"  # PyTorch refuses it, or has no result that float32 can check.
QUIET = {"right", NO_ANSWER}
MOVES = {
    "as given": lambda x: x,
    "at halves": lambda x: (x / 2).round() / 2,
    "at threes": lambda x: (x / 3).round() * 3,
    "large": lambda x: x * 25,
}


class Samples(torch.nn.Module):
    """Gives a weighted sum of the results of each sample, whose tensors are its state."""

    def __init__(self, function, samples):
        super().__init__()
        self.function, self.calls = function, []
        for number, sample in enumerate(samples):
            leaves, layout = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
            names = {}
            for place, leaf in enumerate(leaves):
                if isinstance(leaf, torch.Tensor):
                    kind = torch.nn.Parameter if leaf.requires_grad else torch.nn.Buffer
                    names[place] = f"s{number}_{place}"
                    setattr(self, names[place], kind(leaf.detach().clone().contiguous()))
            others = [None if place in names else leaf for place, leaf in enumerate(leaves)]
            self.calls.append((names, others, layout))

    def loss(self, number):
        names, others, layout = self.calls[number]
        leaves = [getattr(self, names[i]) if i in names else leaf for i, leaf in enumerate(others)]
        first, args, kwargs = pytree.tree_unflatten(leaves, layout)
        results = pytree.tree_leaves(self.function(first, *args, **kwargs))
        floats = [
            r.float().flatten() for r in results if torch.is_tensor(r) and r.is_floating_point()
        ]
        return sum((r * (torch.arange(r.numel()) * 1.7 + 0.3).cos()).sum() for r in floats)

    def forward(self, x):
        return tuple(self.loss(number) + x.sum() for number in range(len(self.calls)))


def samples_of(operator):
    """Small ones, that differ in more than their shapes."""
    torch.manual_seed(0)
    kinds = {}
    for sample in operator.sample_inputs("cpu", torch.float32, requires_grad=True):
        leaves = pytree.tree_leaves((sample.input, sample.args, sample.kwargs))
        sizes = [leaf.numel() for leaf in leaves if torch.is_tensor(leaf)]
        if sizes and sizes[0] > 1 and all(0 < size < 3000 for size in sizes):
            kinds[re.sub(r"Tensor\[[^\]]*\]", "", sample.summary())] = sample
    return random.Random(0).sample(list(kinds.values()), min(len(kinds), MOST_SAMPLES))


def compare(program, model, number, folder):
    """Returns "right", or else what happened. `folder` has the sample's own model."""
    model.zero_grad()
    loss = model.loss(number)
    loss.backward()
    weights = {n: w for n, w in model.named_parameters() if n.startswith(f"s{number}_")}
    want = {n: torch.zeros_like(w) if w.grad is None else w.grad for n, w in weights.items()}
    if not all(tensor.abs().max() < 1e6 for tensor in (loss, *want.values())):
        return NO_ANSWER
    save_file({name: weight.detach() for name, weight in weights.items()}, folder / "first")
    flags = f"--loss model --optimizer sgd --lr {RATE} --mesh 1x1 --metrics metrics --save last"
    words = [program, "train", "model.onnx", "--data", "data", "--weights", "first", *flags.split()]
    done = subprocess.run(words, cwd=folder, capture_output=True, text=True)
    # At this rate a step may leave the function's domain, and its weights are then in a spare file.
    spares = list(folder.glob("last.step-1*")) if "has diverged" in done.stderr else []
    if spares:
        spares[0].replace(folder / "last")
    elif done.returncode:
        reason = " ".join(done.stderr.rpartition("error:")[2].split())[:150]
        return f"{'refused' if done.returncode == 2 else 'failed'}: {reason}"
    got = json.loads((folder / "metrics").read_text())["loss"]
    if abs(got - loss) > 2e-4 * abs(loss) + 2e-6 * max(w.abs().sum() for w in weights.values()):
        return f"differs: the value is {got}, and {loss} in PyTorch"
    last = load_file(folder / "last")
    for name, gradient in want.items():
        error = ((weights[name] - last[name]) / RATE - gradient).abs().max()
        if error > 3e-4 * gradient.abs().max() + 2e-6:
            return f"differs: a gradient by {error:.3g}"
    return "right"


def check(program, operator, samples, folder):
    """Returns the outcome of each sample at each place."""
    model = Samples(operator.op, samples).eval()
    options = {"input_names": ["x"], "dynamo": True, "optimize": False, "verbose": False}
    try:
        proto = torch.onnx.export(model, (torch.zeros(1, 1),), **options).model_proto
    except torch.onnx.OnnxExporterError:
        if len(samples) == 1:
            return ["not exported"]
        return [each for sample in samples for each in check(program, operator, [sample], folder)]
    first = {name: weight.detach().clone() for name, weight in model.named_parameters()}
    outcomes = []
    for number, output in enumerate(list(proto.graph.output)):
        del proto.graph.output[:]
        proto.graph.output.append(output)
        onnx.save(proto, folder / "model.onnx")
        for where, move in MOVES.items():
            for name, weight in model.named_parameters():
                weight.data = move(first[name]).clone()
            try:
                outcome = compare(program, model, number, folder)
            except RuntimeError:
                outcome = NO_ANSWER
            outcomes.append(outcome if outcome in QUIET else f"{outcome} ({where})")
            if outcome not in QUIET:
                break
    return outcomes


def main():
    warnings.filterwarnings("ignore")
    logging.disable(logging.CRITICAL)
    program, names = Path(sys.argv[1]).resolve(), sys.argv[2:]
    counts = collections.Counter()
    for operator in op_db:
        takes_floats = torch.float32 in operator.supported_dtypes("cpu")
        if names and operator.name not in names or RANDOM.search(operator.name):
            continue
        if not (operator.supports_autograd and takes_floats and samples_of(operator)):
            continue
        with tempfile.TemporaryDirectory() as folder:
            save_file({"x": torch.zeros(1, 1)}, Path(folder, "data"))
            outcomes = check(program, operator, samples_of(operator), Path(folder))
        counts.update(outcome.partition(":")[0] for outcome in outcomes)
        for outcome in sorted(set(outcomes) - QUIET):
            print(f"{operator.name} {operator.variant_test_name}: {outcome}", flush=True)
    print(dict(counts))


if __name__ == "__main__":
    main()
