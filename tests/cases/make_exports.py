"""Writes cases for the layers that users export, with both exporters and several opsets.

    make_exports.py FOLDER [NAME ...]
    check.py build/bin/pipeshard --root FOLDER --suite models

They are not stored, so that they show what the installed PyTorch writes.
"""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from reference import ROWS, write_case
from torch import nn


class Between(nn.Module):
    """Applies a function to [batch, 6, 8], between two layers that train."""

    def __init__(self, function, width):
        super().__init__()
        self.first, self.function, self.last = nn.Linear(5, 8), function, nn.Linear(width, 3)

    def forward(self, x):
        return self.last(self.function(self.first(x)))


def flat(parts):
    return torch.cat([part.flatten(1) for part in parts], 1)


def activations(h):
    functions = [
        F.celu,
        F.elu,
        F.selu,
        F.softplus,
        F.softsign,
        F.mish,
        F.hardswish,
        F.hardsigmoid,
        F.hardtanh,
        F.relu6,
        F.logsigmoid,
        F.leaky_relu,
        F.glu,
        F.tanhshrink,
        F.silu,
        F.gelu,
        torch.floor,
        torch.ceil,
        torch.round,
    ]
    return flat(
        [
            *(f(h) for f in functions),
            F.gelu(h, approximate="tanh"),
            h.clamp(-0.3, 0.4),
            h.clamp(min=0.1),
            torch.fmod(h, 0.75),
            torch.remainder(h, 0.75),
            torch.log1p(h.abs()),
            torch.rsqrt(h * h + 1),
        ]
    )


def reductions(h):
    picked = h.gather(2, h.argmax(2, keepdim=True))
    return (
        flat(
            [
                h.sum(1),
                h.mean((1, 2), keepdim=True),
                h.amax(1),
                h.amin(2),
                h.max(2).values,
                h.prod(1),
                h.var(2),
                h.std(1),
                h.logsumexp(2),
                h.norm(dim=1),
                F.normalize(h, dim=2),
                h.cumsum(1),
                h.log_softmax(1),
                picked,
                F.one_hot(h.argmin(2), 8).to(h.dtype),
            ]
        )
        * 0.3
    )


def shapes(h):
    a, b = h.chunk(2, dim=2)
    shifted = torch.zeros_like(h)
    shifted[:, 1:] = h[:, :-1]
    padded = [
        F.pad(h, (2, 3), mode=mode) for mode in ("constant", "reflect", "replicate", "circular")
    ]
    return (
        flat(
            [
                *padded,
                torch.stack([a, b], 1),
                h.split([1, 5], 1)[1],
                h.flip(1),
                h.roll(2, 2),
                h[:, ::2],
                h.tril(),
                h.repeat(1, 2, 1),
                h.unbind(1)[2],
                h.masked_fill(h > 0.5, 0.0),
                shifted,
            ]
        )
        * 0.5
    )


def einsums(h):
    heads = h.unflatten(2, (2, 4))
    scores = torch.einsum("bqhd,bkhd->bhqk", heads, heads).softmax(-1)
    return flat(
        [
            torch.einsum("bhqk,bkhd->bqhd", scores, heads),
            torch.einsum("...ij->...j", h),
            torch.einsum("bii->bi", h[:, :, :6]),
            torch.einsum("bi,bij,bj->bj", h[:, :, 0], h, h[:, 0]),
        ]
    )


class Encoder(nn.Module):
    """The batch is the second dimension inside."""

    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0)

    def forward(self, h):
        return self.layer(h.transpose(0, 1)).transpose(0, 1).flatten(1)


class Rotary(nn.Module):
    """Opset 23 has RMSNormalization, RotaryEmbedding and Attention."""

    def __init__(self):
        super().__init__()
        self.norm = nn.RMSNorm(8, eps=1e-5)
        self.register_buffer("angles", torch.randn(6, 2))

    def forward(self, h):
        heads = self.norm(h).unflatten(2, (2, 4)).transpose(1, 2)
        positions = torch.arange(6).expand(h.shape[0], 6)
        cos, sin = self.angles.cos(), self.angles.sin()
        if torch.onnx.is_in_onnx_export():
            query = torch.onnx.ops.rotary_embedding(heads, cos, sin, positions)
            key = torch.onnx.ops.rotary_embedding(heads, cos, sin, positions, interleaved=True)
        else:  # Those ops have no gradient in PyTorch.
            turn = lambda a, b: [a * cos - b * sin, a * sin + b * cos]
            query = torch.cat(turn(*heads.chunk(2, -1)), -1)
            key = torch.stack(turn(heads[..., ::2], heads[..., 1::2]), -1).flatten(-2)
        return F.scaled_dot_product_attention(query, key, heads, is_causal=True).flatten(1)


def older(opset, **options):
    return {"dynamo": False, "do_constant_folding": False, "opset_version": opset, **options}


EXPORTS = {
    "activations": (lambda: activations, [{"opset_version": 18}, older(13)]),
    "reductions": (lambda: reductions, [{"opset_version": 21}, older(13), older(18)]),
    "shapes": (lambda: shapes, [{"opset_version": 19}, older(14)]),
    "einsums": (lambda: einsums, [{"opset_version": 22}, older(15)]),
    "encoder": (
        Encoder,
        [
            {"opset_version": 20},
            {"opset_version": 23, "static": True},
            older(17),
            older(16, static=True),
        ],
    ),
    "rotary": (Rotary, [{"opset_version": 23}]),
}


def make_between(function):
    model = Between(function, function(torch.zeros(2, 6, 8)).shape[1])
    return model, {"x": torch.randn(ROWS, 6, 5), "labels": torch.randn(ROWS, 3)}


if __name__ == "__main__":
    for name in sys.argv[2:] or EXPORTS:
        layer, variants = EXPORTS[name]
        for options in variants:
            write_case(
                Path(sys.argv[1]),
                f"{name}_{options['opset_version']}{'' if options.get('dynamo', True) else '_older'}",
                name,
                "mse",
                lambda layer=layer: make_between(layer()),
                **options,
            )
