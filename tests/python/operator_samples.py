#!/usr/bin/env python3
"""Compares values and gradients with PyTorch's, on its own samples for each operator.

Prints how many samples are right, refused or wrong, and exits with 1 if any is wrong.
"""

import argparse
import collections
import itertools
import sys
import warnings

import torch
from torch import nn
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import pipeshard

LAYOUTS = {"one": dict(mesh="1x1"), "split": dict(mesh="1x2", stages=1, shard="tensor")}
TOLERANCE = 1e-3
MOST_ELEMENTS = 10_000
# Their results are not a function of their arguments.
UNDEFINED = ("empty", "new_empty", "resize", "rand", "nn.functional.rrelu")
ONES = {"one": torch.ones(2, 1)}


def is_float(leaf):
    return isinstance(leaf, torch.Tensor) and leaf.dtype == torch.float32


class Samples(nn.Module):
    """The samples' floats are its weights, times a 1 from the batch, so that they can be split."""

    def __init__(self, op, samples):
        super().__init__()
        self.op, self.calls = op, []
        self.spare = nn.Parameter(torch.ones(()))
        for number, sample in enumerate(samples):
            leaves, tree = tree_flatten((sample.input, sample.args, sample.kwargs))
            for place, leaf in enumerate(leaves):
                name = f"t{number}_{place}"
                if is_float(leaf) and leaf.requires_grad:
                    setattr(self, name, nn.Parameter(leaf.detach().clone()))
                elif isinstance(leaf, torch.Tensor):
                    self.register_buffer(name, leaf.detach().clone())
            plain = [None if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
            self.calls.append((plain, tree))

    def results(self, number, one):
        plain, tree = self.calls[number]
        leaves = [getattr(self, f"t{number}_{place}", leaf) for place, leaf in enumerate(plain)]
        leaves = [x * one if is_float(x) and x.requires_grad else x for x in leaves]
        first, arguments, keywords = tree_unflatten(leaves, tree)
        return tree_leaves(self.op(first, *arguments, **keywords))


def weighted_sum(result):
    """Elements that are not finite count as small numbers of their own. The shape counts too."""
    values = result.float().flatten().nan_to_num(3, 5, 7)
    phase = 1 + sum(axis * size for axis, size in enumerate(result.shape, 1))
    return (values * (torch.arange(values.numel()) * 0.7 + phase).sin()).sum()


def loss_of(model, batch):
    one = (batch["one"] * model.spare).mean()
    sums = {
        str(number): sum(map(weighted_sum, model.results(number, one)), 0 * one)
        for number in range(len(model.calls))
    }
    return sum(sums.values(), one), sums


def eager(op, sample):
    """The sum and the weights after a step; None unless PyTorch has finite ones, twice alike."""
    try:
        model = Samples(op, [sample])
        loss, sums = loss_of(model, ONES)
        loss.backward()
        torch.optim.SGD(model.parameters(), 1).step()
        again = loss_of(Samples(op, [sample]), ONES)[1]["0"]
        is_small = sum(tensor.numel() for tensor in model.state_dict().values()) < MOST_ELEMENTS
        is_finite = all(weight.isfinite().all() for weight in model.parameters())
    except Exception:
        return None
    return (again.item(), model) if is_small and is_finite and sums["0"] == again else None


def is_close(got, wanted):
    got, wanted = torch.as_tensor(got), torch.as_tensor(wanted)
    return bool((got - wanted).norm() <= TOLERANCE * (1 + wanted.norm()))


def verdicts(op, cases, layout):
    model = Samples(op, [sample for sample, _ in cases])
    try:
        optimizer = torch.optim.SGD(model.parameters(), 1)
        plan = pipeshard.compile(model, optimizer, ONES, loss=loss_of, microbatches=1, **layout)
        with plan.launch() as job:
            metrics = job.step(ONES).metrics
    except Exception as error:
        if len(cases) > 1:
            return [verdict for case in cases for verdict in verdicts(op, [case], layout)]
        return ["refused: " + " ".join(str(error).split())[:150]]
    found = []
    for number, (sample, (total, stepped)) in enumerate(cases):
        weights = [
            (getattr(model, name.replace("t0_", f"t{number}_")), weight)
            for name, weight in stepped.named_parameters()
            if name != "spare"
        ]
        if not is_close(metrics[str(number)], total):
            found.append(f"wrong: {metrics[str(number)]} for {total} in {sample.summary()}")
        elif not all(is_close(*pair) for pair in weights):
            found.append(f"wrong: a gradient in {sample.summary()}")
        else:
            found.append("right")
    return found


def cases_of(op, count):
    """Spread evenly over its samples."""
    torch.manual_seed(0)
    samples = op.sample_inputs("cpu", torch.float32, requires_grad=op.supports_autograd)
    samples = [each for each in itertools.islice(samples, 100) if not each.kwargs.get("dropout_p")]
    spread = samples[:: max(len(samples) // count, 1)][:count]
    return [(sample, wanted) for sample in spread if (wanted := eager(op, sample))]


def is_tried(op):
    is_random = (
        getattr(op.op, "__name__", "") == "<lambda>"
        and "wrapper_set_seed" in op.op.__code__.co_names
    )
    is_random &= not op.name.endswith("attention")
    return (
        torch.float32 in op.supported_dtypes("cpu")
        and not is_random
        and not op.name.startswith(UNDEFINED)
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="of operators (default: all)")
    parser.add_argument("--samples", type=int, default=4, help="for each")
    parser.add_argument("--layout", choices=LAYOUTS, default="one")
    parser.add_argument("--part", type=int, nargs=2, default=(0, 1), metavar=("I", "N"))
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    ops = [op for op in op_db if is_tried(op) and (op.name in args.names or not args.names)]
    counts = collections.Counter()
    for op in ops[args.part[0] :: args.part[1]]:
        cases = cases_of(op, args.samples)
        found = verdicts(op, cases, LAYOUTS[args.layout]) if cases else []
        counts.update(verdict.partition(":")[0] for verdict in found)
        for verdict in dict.fromkeys(found):
            print(op.full_name, verdict, flush=True)
    print(f"{counts['right']} passed, {counts['refused']} refused, {counts['wrong']} wrong")
    return 1 if counts["wrong"] else 0


if __name__ == "__main__":
    sys.exit(main())
