#!/usr/bin/env python3
"""Shows how the step of a small Qwen3 mixture, with random weights, grows with its experts.

Run this with a Python that has the package and transformers.
"""

import statistics
from collections.abc import Callable
from typing import Any

import torch
import transformers
from program import run_parts
from python_package import Batch, seconds

import pipeshard

ROUNDS, WARM_UP = 5, 2
SIZES = dict(vocab_size=8192, hidden_size=512, moe_intermediate_size=256, num_hidden_layers=4)
SIZES |= dict(num_attention_heads=8, num_key_value_heads=2, head_dim=64, num_experts_per_tok=4)


def mixture(experts: int) -> Any:
    torch.manual_seed(0)
    config = transformers.Qwen3MoeConfig(**SIZES, num_experts=experts, use_cache=False)
    return transformers.Qwen3MoeForCausalLM(config).train()


def rows() -> Batch:
    tokens = torch.randint(0, SIZES["vocab_size"], (8, 256))
    return {"input_ids": tokens, "labels": tokens.clone()}


def compare(name: str, first: Callable[[Batch], Any], second: Callable[[Batch], Any]) -> None:
    batches = [rows() for _ in range(WARM_UP + ROUNDS)]
    rounds = [(seconds(first, batch), seconds(second, batch)) for batch in batches][WARM_UP:]
    ratios = [a / b for a, b in rounds]
    a, b = map(statistics.median, zip(*rounds, strict=True))
    print(
        f"{name}: {a:.2f} s against {b:.2f} s, {statistics.median(ratios):.2f}x"
        f" ({min(ratios):.2f} to {max(ratios):.2f})",
        flush=True,
    )


def growth() -> None:
    """Plain SGD is the least that an optimizer can take."""
    many, few = (
        pipeshard.compile(model, torch.optim.SGD(model.parameters(), 1e-4), rows())
        for model in (mixture(128), mixture(32))
    )
    with many.launch() as first, few.launch() as second:
        compare("128 experts against 32, with SGD", first.step, second.step)


if __name__ == "__main__":
    run_parts(__doc__, growth)
