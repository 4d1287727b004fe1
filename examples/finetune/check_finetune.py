"""Runs finetune.py, repeats its steps in float32 PyTorch, and compares the losses."""

import runpy
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

TOLERANCE = 1e-3


def main() -> None:
    losses: list[float] = []
    path = Path(__file__).with_name("finetune.py")
    script = runpy.run_path(str(path), {"print": losses.append})
    model = AutoModelForCausalLM.from_pretrained(script["name"]).float().train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=script["optimizer"].defaults["lr"])
    for step, (batch, ours) in enumerate(zip(script["loader"], losses, strict=True), 1):
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: {ours:.6f} in Pipeshard, {loss.item():.6f} in PyTorch", flush=True)
        if not abs(ours - loss.item()) <= TOLERANCE:
            sys.exit(f"they differ by more than {TOLERANCE}")


if __name__ == "__main__":
    main()
