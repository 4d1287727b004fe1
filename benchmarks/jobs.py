#!/usr/bin/env python3
"""Times five fine-tuning jobs beside eager and compiled PyTorch, in turn, on two cores.

Weights are random, and each step has a batch of its own. Run this with a Python that has the
package, transformers and peft.
"""

import contextlib
import os
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import transformers
from experts import mixture
from fine_tuning import lora, peak_mib
from program import children_of, run_parts
from python_package import SIZES, Batch, chat, in_new_process, seconds, smollm

import pipeshard

ROUNDS, WARM_UP = 5, 1
VOCABULARY = 8192
Step = Callable[[Batch], Any]


def llama(layers: int = 4) -> Any:
    sizes = SIZES | dict(num_hidden_layers=layers, vocab_size=VOCABULARY)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, use_cache=False))


def distilbert() -> Any:
    return transformers.DistilBertForSequenceClassification(transformers.DistilBertConfig())


def padded(rows: int, length: int, vocabulary: int) -> Batch:
    order = torch.randperm(rows)
    return {name: tensor[order] for name, tensor in chat(rows, length, vocabulary).items()}


def full(rows: int, length: int) -> Batch:
    tokens = torch.randint(0, VOCABULARY, (rows, length))
    return {"input_ids": tokens, "labels": tokens.clone()}


def texts() -> Batch:
    return padded(16, 128, 30522) | {"labels": torch.randint(0, 2, (16,))}


@dataclass
class Work:
    model: Callable[[], Any]
    batch: Callable[[], Batch]

    def prepare(self, **options: Any) -> tuple[Any, torch.optim.Optimizer]:
        torch.manual_seed(0)
        model = self.model().train()
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        return model, torch.optim.AdamW(trained, 1e-4, **options)

    def in_pytorch(self, compiled: bool = False, precision: str = "fp32") -> Step:
        model, optimizer = self.prepare(fused=True)
        forward = torch.compile(model) if compiled else model

        def step(batch: Batch) -> None:
            with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bf16"):
                loss = forward(**batch).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        return step

    @contextlib.contextmanager
    def in_pipeshard(self, precision: str = "fp32") -> Iterator[Step]:
        with pipeshard.compile(*self.prepare(), self.batch(), precision=precision).launch() as job:
            yield job.step


WORKS = {
    "chat": Work(lambda: smollm()[0], partial(padded, 4, 256, SIZES["vocab_size"])),
    "lora": Work(lambda: lora()[0], partial(padded, 4, 256, SIZES["vocab_size"])),
    "classify": Work(distilbert, texts),
    "experts": Work(partial(mixture, 32), partial(full, 8, 256)),
    "long": Work(llama, partial(full, 1, 4096)),
}


def least_flops(work: Work) -> float:
    """Of the products that a step cannot skip. A classifier's last layer serves one token a row."""
    model, batch = work.prepare()[0], work.batch()
    config, rows = model.config, len(batch["input_ids"])
    lengths = batch.get("attention_mask", torch.ones_like(batch["input_ids"])).sum(1)
    layers, width = config.num_hidden_layers, config.hidden_size
    is_causal = batch["labels"].dim() == 2
    if is_causal:
        labels = int((batch["labels"][:, 1:] != -100).sum())
        pairs = layers * (lengths * (lengths + 1)).sum() / 2
    else:
        labels, pairs = rows, ((layers - 1) * lengths * lengths + lengths).sum()

    def tokens_of(name: str) -> float:
        is_last = f".layer.{layers - 1}." in name and not name.endswith(("k_lin", "v_lin"))
        if is_last or name.endswith(("lm_head", "classifier")):
            return labels
        share = config.num_experts_per_tok / config.num_experts if "experts" in name else 1
        return float(lengths.sum() * share)

    return float(12 * width * pairs) + sum(
        (6 if weight.requires_grad else 4) * weight.numel() * tokens_of(name)
        for name, module in model.named_modules()
        for weight in module.parameters(recurse=False)
        if weight.dim() >= 2 and not isinstance(module, torch.nn.Embedding)
    )


@contextlib.contextmanager
def product_rate() -> Iterator[Callable[[], float]]:
    """The better of PyTorch's rate and ours, in FLOP/s, for a chain of large products."""
    layers, rows, width = 8, 4096, 1152
    chain = torch.nn.Sequential(*(torch.nn.Linear(width, width, bias=False) for _ in range(layers)))
    x = torch.randn(rows, width)

    def loss(model: Any, batch: torch.Tensor) -> Any:
        return model(batch).mean()

    plan = pipeshard.compile(chain, torch.optim.SGD(chain.parameters(), 0), x, loss=loss)
    with plan.launch() as job:
        flops = 2 * layers * rows * width**2
        theirs = torch.no_grad()(chain)
        yield lambda: flops / min(seconds(theirs, x), seconds(job.evaluate, x))


def in_turn(work: Work, *steps: Step) -> list[list[float]]:
    """Each round's seconds."""
    batches = [work.batch() for _ in range(WARM_UP + ROUNDS)]
    return [[seconds(step, batch) for step in steps] for batch in batches][WARM_UP:]


def spread(ratios: list[float]) -> str:
    return f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"


def compare(name: str) -> None:
    work, rates = WORKS[name], []
    with work.in_pipeshard() as ours, work.in_pipeshard("bf16") as narrow, product_rate() as rate:
        peers = work.in_pytorch(), work.in_pytorch(compiled=True)
        rounds = in_turn(work, *peers, ours, narrow, lambda _: rates.append(rate()))
    eager, compiled, own, *_ = map(statistics.median, zip(*rounds, strict=True))
    ratios = [min(each[:2]) / each[2] for each in rounds]
    floor = least_flops(work) / max(rates)
    print(
        f"{name}: ours {own:.2f} s, eager {eager:.2f} s, compiled {compiled:.2f} s:"
        f" {spread(ratios)}; the floor at {max(rates) / 1e9:.0f} GFLOP/s is {floor / own:.2f} of"
        f" ours; bf16 takes {spread([each[3] / each[2] for each in rounds])}",
        flush=True,
    )


def speed() -> None:
    for name in WORKS:
        in_new_process(partial(compare, name))


def compare_in_bf16(name: str) -> None:
    work = WORKS[name]
    peers = [work.in_pytorch(compiled, "bf16") for compiled in (False, True)]
    with work.in_pipeshard("bf16") as ours:
        rounds = in_turn(work, ours, work.in_pytorch(compiled=True), *peers)
    print(f"{name} in bf16: {spread([min(each[1:]) / each[0] for each in rounds])}", flush=True)


def bf16() -> None:
    """Against PyTorch in both precisions, where the processor multiplies bfloat16."""
    if not torch.cpu._is_avx512_bf16_supported():
        print("bf16: this processor has no such instructions")
        return
    for name in WORKS:
        in_new_process(partial(compare_in_bf16, name))


def our_memory() -> float:
    with WORKS["chat"].in_pipeshard() as step:
        for _ in range(3):
            step(WORKS["chat"].batch())
        return peak_mib(children_of(os.getpid()))


def eager_memory() -> float:
    assert transformers.LlamaForCausalLM  # An idle process has imported it.
    idle, step = peak_mib([os.getpid()]), WORKS["chat"].in_pytorch()
    for _ in range(3):
        step(WORKS["chat"].batch())
    return peak_mib([os.getpid()]) - idle


def memory() -> None:
    ours, theirs = in_new_process(our_memory), in_new_process(eager_memory)
    print(f"chat: workers {ours:.0f} MiB, eager PyTorch {theirs:.0f} MiB: {ours / theirs:.2f}")


def growth() -> None:
    """Each larger job takes turns with the base."""

    def sized(rows: int = 4, layers: int = 2, length: int = 128) -> Work:
        return Work(partial(llama, layers), partial(padded, rows, length, VOCABULARY))

    base = sized()
    larger = {"rows": sized(rows=40), "layers": sized(layers=20), "length": sized(length=1280)}
    with base.in_pipeshard() as first:
        for name, work in larger.items():
            own = children_of(os.getpid())
            with work.in_pipeshard() as step:
                rounds = in_turn(work, step, lambda _: first(base.batch()))
                added = [pid for pid in children_of(os.getpid()) if pid not in own]
                print(
                    f"ten times the {name}: {least_flops(work) / least_flops(base):.1f}x the work,"
                    f" {spread([large / small for large, small in rounds])} the time,"
                    f" {peak_mib(added) / peak_mib(own):.1f}x the memory",
                    flush=True,
                )


if __name__ == "__main__":
    run_parts(__doc__, speed, bf16, memory, growth)
