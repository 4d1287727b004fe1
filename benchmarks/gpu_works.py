"""The GPU benchmark's models and batches, as files that Pipeshard and PyTorch both read."""

import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import transformers

EXPORT = Path(__file__).resolve().parent.parent / "scripts/export_hf.py"
RATE, DECAY, CLIP = 1e-4, 0.01, 1.0


@dataclass(frozen=True)
class Work:
    config: Any
    rows: int
    length: int
    steps: int  # The first third warms up.
    is_padded: bool = False

    def flops(self) -> float:
        """Of a step on full rows: the products with weights, and the causal half of attention."""
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(self.config)
        layers = [m for m in model.modules() if not isinstance(m, torch.nn.Embedding)]
        matrices = [p for layer in layers for p in layer.parameters(recurse=False) if p.dim() == 2]
        attended = self.config.num_hidden_layers * self.config.hidden_size * self.length
        return float(6 * (sum(p.numel() for p in matrices) + attended) * self.rows * self.length)


GPT2_SMALL = transformers.GPT2Config(resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)
LLAMA_1B = transformers.LlamaConfig(
    vocab_size=128256,
    hidden_size=2048,
    intermediate_size=8192,
    num_hidden_layers=16,
    num_attention_heads=32,
    num_key_value_heads=8,
    max_position_embeddings=131072,
    tie_word_embeddings=True,
)
WORKS = {"gpt2": Work(GPT2_SMALL, 16, 1024, 45), "llama": Work(LLAMA_1B, 4, 4096, 12)}
WORKS |= {f"{name}-padded": replace(work, is_padded=True) for name, work in WORKS.items()}


def batches_of(work: Work) -> dict[str, Any]:
    """Low tokens are more common, so there is something to learn. A padded row is half to full."""
    torch.manual_seed(0)
    rows = work.rows * work.steps
    tokens = (torch.rand(rows, work.length) ** 4 * work.config.vocab_size).long()
    if not work.is_padded:
        return {"input_ids": tokens, "labels": tokens.clone()}
    mask = torch.arange(work.length) < torch.randint(work.length // 2, work.length + 1, (rows, 1))
    return {
        "input_ids": tokens * mask,
        "attention_mask": mask.long(),
        "labels": tokens.masked_fill(~mask, -100),
    }


def write_files(works: dict[Path, Work]) -> None:
    """Gives each folder random weights and data.safetensors, and model.onnx unless it has one."""
    exports = []
    for folder, work in works.items():
        if not (folder / "data.safetensors").exists():
            torch.manual_seed(0)
            with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
                model = transformers.AutoModelForCausalLM.from_config(work.config)
            model.bfloat16().save_pretrained(folder)
            safetensors.torch.save_file(batches_of(work), folder / "data.safetensors")
        if not (folder / "model.onnx").exists():
            flags = [f"--seq={work.length}"] + ["--attention-mask"] * work.is_padded
            exports.append(subprocess.Popen([sys.executable, EXPORT, folder, *flags], stdout=2))
    if any([export.wait() for export in exports]):
        sys.exit("a model could not be exported")
