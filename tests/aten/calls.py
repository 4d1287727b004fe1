"""Writes the files beside it: PyTorch's calls whose ONNX form means something else, with PyTorch's
results. tests/cli/test_aten_calls.py compares the program's. It needs torch and onnxscript.
"""

import sys
from math import inf
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import nn

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent / "cases"))
from reference import export  # noqa: E402

T = torch.tensor
EDGES = [-6.0, -3, -1, -0.5, 0, 0.5, 1, 3, 6, 7]
LOGITS = [-200.0, -90, -30, -1, 0, 2, 20, 90, 200]
TINY = [1e-9, -3e-8, 2e-5, 0.5]
SCORES = [[1.0, -2, 0.5], [0, 0, 3], [2, 2, -1], [-1, 4, 0]]
TIES = [[1.0, 3, 3, 1], [2, 2, 2, 2]]
HEADS = (torch.arange(12.0).view(1, 1, 3, 4) * 0.7).sin().tolist()
SEEN = [[False, False, False], [False, True, False], [True, True, True]]
LABELS, CLASS_WEIGHTS = [2, -100, 0, 1], [0.5, 2, 1]


def smoothed(x, **options):
    return F.cross_entropy(x, T(LABELS), label_smoothing=0.2, **options)


def attend(x, mask, **options):
    return F.scaled_dot_product_attention(x, x.cos(), x * 2, mask, **options)


# Each is a function, and where to take it.
CALLS = {
    "detach": (lambda x: x * x.detach().tanh(), EDGES),
    "straight_through": (lambda x: x + (x.round() - x).detach(), [0.3, 1.5, -2.7]),
    "padding_row": (lambda x: F.embedding(T([0, 1, 0, 3]), x, padding_idx=0), SCORES),
    "last_padding_row": (lambda x: F.embedding(T([0, 3, 3]), x, padding_idx=-1), SCORES),
    "smoothing": (smoothed, SCORES),
    "weighted_smoothing": (lambda x: smoothed(x, weight=T(CLASS_WEIGHTS)), SCORES),
    "unreduced_smoothing": (lambda x: smoothed(x, reduction="none"), SCORES),
    "probabilities": (
        lambda x: F.cross_entropy(x, x.flip(0).softmax(1), T(CLASS_WEIGHTS), label_smoothing=0.1),
        SCORES,
    ),
    "blind_query": (lambda x: attend(x, T(SEEN)), HEADS),
    "blind_query_by_floats": (
        lambda x: attend(x, torch.zeros(3, 3).masked_fill(~T(SEEN), -inf)),
        HEADS,
    ),
    # So rare that nothing is dropped, but attention stays in pieces.
    "blind_query_with_dropout": (lambda x: attend(x, T(SEEN), dropout_p=1e-9), HEADS),
    "float16": (lambda x: (x + 2048).half().float() - 2048, [0.3, 1, 3, 5.1, -0.6, -1.5]),
    "float16_range": (lambda x: x.half().float().clamp(max=1e5), [65519, 65520, 1e-7, 2e-8, -1]),
    "float16_sum": (lambda x: (x.half() + 2048).float() - 2048, [0.25, 1, 3, 5]),
    "to_bfloat16": (lambda x: x.bfloat16().float(), [257, 259, 0.1, -3.3e38]),
    "narrow_integers": (lambda x: x * x.long().to(torch.int8), [127, 128, -129, 300]),
    "overflow": (lambda x: x * (x.to(torch.uint8) + 200), [1, 55, 56, 255]),
    "clamp": (lambda x: x.clamp(0, 1), EDGES),
    "clamp_min": (lambda x: x.clamp(min=0) + x.clamp_min(1) + x.clamp_max(3), EDGES),
    "clamp_tensors": (lambda x: x.clamp(x.flip(0), x.abs()), [-1.0, 0, 2, 2, 0, 1]),
    "relu6": (F.relu6, EDGES),
    "hardtanh": (F.hardtanh, EDGES),
    "hardsigmoid": (F.hardsigmoid, EDGES),
    "hardswish": (F.hardswish, EDGES),
    "max_dim": (lambda x: x.max(1).values + x.min(1).values * 2, TIES),
    "amax": (lambda x: x.amax(1) + x.min(), TIES),
    "deviation": (lambda x: x.std(1), TIES),
    "log_sigmoid": (F.logsigmoid, LOGITS),
    "binary_logits": (
        lambda x: F.binary_cross_entropy_with_logits(x, torch.full_like(x, 0.3), reduction="none"),
        LOGITS,
    ),
    "binary_probabilities": (
        lambda x: F.binary_cross_entropy(x.sigmoid(), torch.full_like(x, 0.3), reduction="none"),
        [-200.0, -40, -1, 0, 2, 20, 200],
    ),
    "logaddexp": (lambda x: torch.logaddexp(x, x.flip(0)), LOGITS),
    "logaddexp2": (lambda x: torch.logaddexp2(x, x.flip(0)), LOGITS),
    "logcumsumexp": (lambda x: x.logcumsumexp(0), LOGITS),
    "log1p": (torch.log1p, TINY),
    "expm1": (torch.expm1, TINY),
    "xlogy": (lambda x: torch.xlogy(x, F.pad(x[1:] + 2, (1, 0))), [0.0, 0, 3]),
    "sinc": (torch.sinc, [0.0, 0.5]),
    "remainder": (lambda x: x % 0.1 + torch.fmod(x, 0.3), [1.0, -1, 0.5, 1e6]),
    "floor_divide": (lambda x: x + x.detach() // 0.1, [1.0, -1, 0.5]),
    "integer_quotient": (
        lambda x: x * (torch.div(x.long() + 2**25, 1, rounding_mode="floor") - 2**25),
        [1.0, 3],
    ),
    "broadcast_copy": (lambda x: x.new_zeros(3, 4).copy_(x).sum(0) + x.sum(0), [1.0, 2, 3, 4]),
    "converting_copy": (lambda x: x.new_zeros(3, 4).copy_(x.double()).sum(0), [1.0, 2, 3, 4]),
    "divisor": (lambda x: F.avg_pool2d(x, 2, 1, divisor_override=3), HEADS),
    "circular": (lambda x: F.pad(x, (-1, 1, -1, 1), "circular"), HEADS),
    "squeeze": (lambda x: x.squeeze(0), TIES),
}


class Calls(nn.Module):
    """Each call's place is moved by a weight of zeros, which so gets its gradient."""

    def __init__(self, calls):
        super().__init__()
        self.calls = calls
        self.at = nn.ParameterDict(
            {name: torch.zeros(T(at).shape) for name, (_, at) in calls.items()}
        )

    def forward(self, x):
        values = [
            f(T(at, dtype=x.dtype) + self.at[name] + x.sum())
            for name, (f, at) in self.calls.items()
        ]
        shares = [(torch.arange(value.numel()) + 0.3).cos() for value in values]
        return sum((v.flatten() * s).sum() for v, s in zip(values, shares, strict=True)), *values


class Apply(nn.Module):
    def __init__(self, function, layer=None):
        super().__init__()
        self.function, self.layer = function, layer or nn.Linear(2, 2)
        self.register_buffer("center", torch.zeros(2))

    def forward(self, x):
        return self.function(self, x)


def centered(model, x):
    model.center.mul_(0.5).add_(0.5 * x.mean(0))
    return model.layer(x - model.center)


def layer_of(model, x):
    return model.layer(x)


def scattered(model, x, how):
    return model.layer(x).scatter_reduce(1, x.long(), x, how)


# From x[batch,2], in training mode.
MODELS = {
    "batch_norm": Apply(layer_of, nn.BatchNorm1d(2)),
    "instance_norm": Apply(
        lambda m, x: m.layer(x[:, None]), nn.InstanceNorm1d(1, track_running_stats=True)
    ),
    "moving_center": Apply(centered),
    "frequencies": Apply(
        lambda m, x: m.layer(x.long()), nn.Embedding(3, 2, scale_grad_by_freq=True)
    ),
    "scatter_mean": Apply(lambda m, x: scattered(m, x, "mean")),
    "scatter": Apply(lambda m, x: scattered(m, x, "sum")),
    "gather": Apply(lambda m, x: m.layer(x).gather(1, x.long())),
    "attention_dropout": Apply(
        lambda m, x: attend(m.layer(x)[:, None, :, None], None, dropout_p=0.5).flatten(1)
    ),
    "contrastive": Apply(lambda m, x: F.cross_entropy(m.layer(x) @ x.T, torch.arange(x.shape[0]))),
    "root_of_mean": Apply(lambda m, x: m.layer(x).square().mean().sqrt()),
    "plain_mean": Apply(lambda m, x: m.layer(x).square().mean() + m.layer.weight.abs().sum()),
    "batch_centered": Apply(lambda m, x: m.layer(x - x.mean(0))),
    "signs": Apply(lambda m, x: F.linear(x, m.layer.weight.sign(), m.layer.bias)),
}

if __name__ == "__main__":
    torch.manual_seed(0)
    calls, x = Calls(CALLS), torch.zeros(1, 1)
    names = [f"value.{name}" for name in CALLS]
    export(calls, {"x": x}, HERE / "calls.onnx", static=True, outputs=["loss", *names])
    loss, *values = calls(x)
    loss.backward()
    results = {name: value.detach().contiguous() for name, value in zip(names, values, strict=True)}
    results |= {name: weight.grad for name, weight in calls.named_parameters()}
    save_file(results, HERE / "calls.safetensors")
    for name, model in MODELS.items():
        export(model.train(), {"x": torch.ones(4, 2)}, HERE / f"{name}.onnx")
    stopped = Apply(lambda m, x: m.layer(m.layer(x).detach().tanh()))
    export(stopped, {"x": torch.ones(4, 2)}, HERE / "optimized_detach.onnx", optimize=True)
