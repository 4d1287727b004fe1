#!/usr/bin/env python3
"""What frozen weights, checkpoints and coupled rows cost, on two cores and with random weights.

Run this with a Python that has the package, transformers and peft.
"""

import os
import statistics
import tempfile
from pathlib import Path
from typing import Any

import peft
import torch
import torch.nn.functional as F
import transformers
from measure import note_peaks
from program import children_of, run_parts
from python_package import MIB, Batch, chat, in_new_process, seconds, smollm

import pipeshard

ROUNDS = 3


def lora(**options: Any) -> tuple[Any, torch.optim.Optimizer]:
    config = peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
    model = peft.get_peft_model(smollm()[0], config).train()
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    return model, torch.optim.AdamW(trained, 1e-4, **options)


def peak_mib(processes: list[int]) -> float:
    peaks: dict[int, int] = {}
    for pid in processes:
        note_peaks(pid, peaks)
    return sum(peaks.values()) / 1024


def our_lora_memory() -> float:
    with pipeshard.compile(*lora(), chat()).launch() as job:
        for _ in range(ROUNDS):
            job.step(chat())
        return peak_mib(children_of(os.getpid()))


def eager_lora_memory() -> float:
    assert transformers.LlamaForCausalLM  # An idle process has imported it.
    idle = peak_mib([os.getpid()])
    model, optimizer = lora(fused=True)
    for _ in range(ROUNDS):
        model(**chat()).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return peak_mib([os.getpid()]) - idle


def lora_memory() -> None:
    ours, theirs = in_new_process(our_lora_memory), in_new_process(eager_lora_memory)
    print(f"LoRA: workers {ours:.0f} MiB, eager PyTorch {theirs:.0f} MiB: {ours / theirs:.2f}")


def lora_checkpoints() -> None:
    model, optimizer = lora()
    state = 3 * sum(weight.nbytes for weight in optimizer.param_groups[0]["params"])
    plan = pipeshard.compile(model, optimizer, chat(2, 32))
    with tempfile.TemporaryDirectory() as folder, plan.launch(checkpoint=folder) as job:
        seen: set[int] = set()
        for _ in range(ROUNDS):
            job.step(chat(2, 32))
            files = [path.stat() for path in job.save_checkpoint().iterdir()]
            written = sum(file.st_size for file in files if file.st_ino not in seen)
            seen |= {file.st_ino for file in files}
            print(f"a checkpoint: {written / MIB:.1f} MiB, {written / state:.3f} of what trains")


def stall() -> None:
    """`job.batches` takes a due checkpoint as the loop asks for a batch."""
    plan, every = pipeshard.compile(*smollm(), chat()), 3
    with (
        tempfile.TemporaryDirectory(dir=Path.cwd()) as folder,
        plan.launch(checkpoint=folder, checkpoint_every=every, checkpoint_keep=1) as job,
    ):
        batches = job.batches([chat()] * 100)
        batch = next(batches)
        for _ in range(ROUNDS + 1):
            steps, stalls = [], []
            for _ in range(every):
                steps.append(seconds(job.step, batch))
                stalls.append(seconds(next, batches))
                if len(steps) == every - 1:
                    blocking = seconds(job.save_checkpoint)
            print(
                f"stall {stalls[-1]:.2f} s, blocking {blocking:.2f} s; a step takes"
                f" {steps[0]:.2f} s beside the last write, and {steps[-1]:.2f} s alone"
            )


def contrastive(model: Any, batch: Batch) -> torch.Tensor:
    """The halves of each row's embedding are each other's positives."""
    left, right = model(**batch).last_hidden_state[:, 0].chunk(2, dim=1)
    scores = 20 * F.normalize(left) @ F.normalize(right).T
    return F.cross_entropy(scores, torch.arange(scores.shape[0]))


def coupled() -> None:
    batch = {"input_ids": torch.randint(1, 30522, (128, 64))}

    def measure(microbatches: int) -> tuple[float, float]:
        model = transformers.DistilBertModel(transformers.DistilBertConfig()).train()
        optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
        plan = pipeshard.compile(
            model, optimizer, batch, loss=contrastive, microbatches=microbatches
        )
        memory = plan.summary()["meshes"][0]["memory_bytes"]
        with plan.launch() as job:
            step = min(seconds(job.step, batch) for _ in range(2))
            peak = peak_mib(children_of(os.getpid()))
        activations = (memory["activations"] + memory["temporary"]) / MIB
        print(
            f"{microbatches}: {step:.1f} s, {activations:.0f} MiB a device, workers {peak:.0f} MiB"
        )
        return step, activations

    rounds = [(measure(16), measure(1)) for _ in range(ROUNDS)]
    time, memory = (statistics.median(a[i] / b[i] for a, b in rounds) for i in range(2))
    print(f"16 microbatches: {time:.2f} of the time, {memory:.2f} of the activations")


if __name__ == "__main__":
    run_parts(__doc__, lora_memory, lora_checkpoints, stall, coupled)
