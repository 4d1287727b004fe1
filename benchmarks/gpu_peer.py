"""Trains a folder's model with torch.compile, bf16 autocast and fused AdamW, on one GPU."""

import time
from pathlib import Path

import safetensors.torch
import torch
import transformers


class TorchTrainer:
    def __init__(self, folder: Path, rows: int, rate: float, decay: float, clip: float) -> None:
        torch.compiler.reset()
        self.model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        self.model.cuda().train()
        self.forward = torch.compile(self.model)
        self.optimizer = torch.optim.AdamW(
            self.model.parameters(), rate, weight_decay=decay, fused=True
        )
        self.clip = clip
        data = safetensors.torch.load_file(folder / "data.safetensors")
        parts = [tensor.pin_memory().split(rows) for tensor in data.values()]
        self.batches = [dict(zip(data, batch, strict=True)) for batch in zip(*parts, strict=True)]
        self.peak_bytes = 0

    def train(self) -> list[dict[str, float]]:
        """Takes a step on each batch. The results have the keys of Pipeshard's metrics."""
        steps = []
        for number, batch in enumerate(self.batches):
            if number == 1:  # The first step may compile.
                torch.cuda.reset_peak_memory_stats()
            start = time.perf_counter()
            inputs = {name: tensor.cuda(non_blocking=True) for name, tensor in batch.items()}
            with torch.autocast("cuda", torch.bfloat16):
                loss = self.forward(**inputs, use_cache=False).loss
            loss.backward()
            norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.clip)
            self.optimizer.step()
            self.optimizer.zero_grad()
            steps.append({"loss": loss.item(), "grad_norm": norm.item()})
            steps[-1]["step_seconds"] = time.perf_counter() - start
        self.peak_bytes = torch.cuda.max_memory_allocated()
        torch.cuda.empty_cache()
        return steps
