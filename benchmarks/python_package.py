#!/usr/bin/env python3
"""Times the Python package, and measures its memory, beside PyTorch on the same two cores.

The model has SmolLM2-135M's sizes and random weights. Run this with a Python that has the package.
"""

import contextlib
import multiprocessing
import os
import re
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
import transformers
from measure import PEERS, measure_ours
from program import children_of, run_parts
from safetensors.torch import save_file

import pipeshard
from pipeshard.calls import PROGRAM

Batch = dict[str, torch.Tensor]
SIZES = dict(vocab_size=49152, hidden_size=576, intermediate_size=1536, num_hidden_layers=30)
SIZES |= dict(num_attention_heads=9, num_key_value_heads=3, tie_word_embeddings=True)
MIB = 1 << 20


def smollm(**options: Any) -> tuple[Any, torch.optim.Optimizer]:
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, use_cache=False))
    return model.train(), torch.optim.AdamW(model.parameters(), 1e-4, **options)


def chat(rows: int = 4, length: int = 256, vocabulary: int = SIZES["vocab_size"]) -> Batch:
    """A prompt without labels, an answer, and padding."""
    places = torch.arange(length)
    mask = places < torch.linspace(length // 2, length, rows).long()[:, None]
    tokens = torch.randint(1, vocabulary, (rows, length)) * mask
    labels = tokens.masked_fill(~mask | (places < length // 4), -100)
    return {"input_ids": tokens, "attention_mask": mask.long(), "labels": labels}


def seconds(function: Callable[..., Any], *arguments: Any) -> float:
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def pytorch_step(compiled: bool = False) -> Callable[[Batch], None]:
    model, optimizer = smollm(fused=True)
    forward = torch.compile(model) if compiled else model

    def step(batch: Batch) -> None:
        forward(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def in_new_process(function: Callable[[], Any]) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function).result()


def our_start() -> float:
    model, optimizer = smollm()
    start = time.perf_counter()
    with pipeshard.compile(model, optimizer, chat()).launch() as job:
        job.step(chat())
        return time.perf_counter() - start - seconds(job.step, chat())


def export_time() -> float:
    batch, sizes = chat(), {0: torch.export.Dim.AUTO, 1: torch.export.Dim.AUTO}
    model, shapes = smollm()[0], dict.fromkeys(batch, sizes)
    return seconds(lambda: torch.export.export(model, (), batch, dynamic_shapes=shapes))


def compiled_start() -> float:
    with tempfile.TemporaryDirectory() as os.environ["TORCHINDUCTOR_CACHE_DIR"]:
        step = pytorch_step(compiled=True)
        return seconds(step, chat()) - seconds(step, chat())


def start() -> None:
    for function in (our_start, export_time, compiled_start):
        print(f"{function.__name__}: {in_new_process(function):.1f} s", flush=True)


def shapes() -> None:
    with pipeshard.compile(*smollm(), chat()).launch() as job:
        job.step(chat())
        batches = [chat(rows, length) for rows in (2, 3, 4) for length in (16, 32, 48)]
        extra = [seconds(job.step, batch) - seconds(job.step, batch) for batch in batches]
    print(f"a new shape: {statistics.median(extra):.2f} s more, and at most {max(extra):.2f} s")


def lengths() -> None:
    theirs, totals = pytorch_step(), torch.zeros(2)
    with pipeshard.compile(*smollm(), chat(rows=2)).launch() as job:
        for length in torch.randint(8, 257, (100,)).tolist():
            batch = chat(2, length)
            totals += torch.tensor([seconds(job.step, batch), seconds(theirs, batch)])
    print(f"100 lengths: {totals[0]:.0f} s, and {totals[1]:.0f} s in eager PyTorch")


def overhead() -> None:
    sys.path.append(str(PEERS))
    import workloads

    model, tokens, labels = workloads.build(workloads.WORKLOADS["tiny"])
    batch = {"input_ids": tokens, "labels": labels}
    plan = pipeshard.compile(
        model,
        torch.optim.AdamW(model.parameters()),
        batch,
        loss=lambda model, batch: workloads.loss_of(model(batch["input_ids"]), batch["labels"]),
        mesh="2x1",
        stages=2,
        microbatches=32,
        schedule="1f1b",
    )
    rounds = []
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        plan.save("plan")
        save_file(batch, "data.safetensors")
        save_file(model.state_dict(), "weights.safetensors")
        run = [PROGRAM, "run", "plan", "--data=data.safetensors", "--weights=weights.safetensors"]
        for _ in range(7):
            with plan.launch() as job:
                ours = statistics.median(seconds(job.step, batch) for _ in range(300))
            rounds.append((ours * 1e3, measure_ours([*run], 300).step_seconds * 1e3))
    extra = statistics.median(ours - program for ours, program in rounds)
    print(f"tiny: {extra:.2f} ms more than the program's {min(p for _, p in rounds):.2f} ms")


def peak_while(step: Callable[[Batch], object]) -> float:
    """Of the sum of this process and its workers, in which they split the pages that they share."""
    processes, sums, is_done = [os.getpid(), *children_of(os.getpid())], [], threading.Event()

    def watch() -> None:
        while not is_done.wait(0.02):
            texts = "".join(Path(f"/proc/{p}/smaps_rollup").read_text() for p in processes)
            sums.append(sum(map(int, re.findall(r"^Pss: +(\d+)", texts, re.MULTILINE))))

    threading.Thread(target=watch).start()
    for _ in range(3):
        step(chat())
    is_done.set()
    return max(sums) / 1024


def our_memory() -> float:
    with pipeshard.compile(*smollm(), chat()).launch() as job:
        return peak_while(job.step)


def eager_memory() -> float:
    return peak_while(pytorch_step())


def memory() -> None:
    ours, theirs = in_new_process(our_memory), in_new_process(eager_memory)
    weights = sum(weight.nbytes for weight in smollm()[0].parameters()) / MIB
    print(f"memory: {ours:.0f} MiB; eager PyTorch {theirs:.0f} MiB, the weights {weights:.0f} MiB")


if __name__ == "__main__":
    run_parts(__doc__, start, shapes, lengths, overhead, memory)
