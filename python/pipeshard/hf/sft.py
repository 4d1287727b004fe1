"""The loss and the metrics of TRL's SFTTrainer.

Its own compute_loss reads numbers back in the middle, for its logs, and so cannot be exported.
"""

import sys
from typing import Any

import torch
import torch.nn.functional as F

IGNORED = -100


def is_loss_of_sft(function: object) -> bool:
    module: Any = sys.modules.get("trl.trainer.sft_trainer")
    return module is not None and function is module.SFTTrainer.compute_loss


def compute_loss(
    trainer: Any, model: torch.nn.Module, inputs: dict[str, Any], items: Any
) -> tuple[torch.Tensor, Any, dict[str, torch.Tensor]]:
    """Returns the loss, the model's outputs and the metrics."""
    features = {k: v for k, v in inputs.items() if k not in ("labels", "shift_labels")}
    balances = getattr(trainer, "aux_loss_enabled", False)
    options = {"use_cache": False} | ({"output_router_logits": True} if balances else {})
    outputs = model(**features | options)
    logits, labels = outputs.logits.float(), inputs.get("shift_labels")
    if labels is None:
        labels = F.pad(inputs["labels"][:, 1:], (0, 1), value=IGNORED)
    metrics = metrics_of(logits.detach(), labels)
    if trainer.compute_loss_func is not None:
        loss = trainer.compute_loss_func(outputs, inputs.get("labels"), num_items_in_batch=items)
    elif trainer.label_smoother is not None and trainer.args.loss_type != "dft":
        loss = trainer.label_smoother(
            outputs, inputs["labels"], shift_labels=True, num_items_in_batch=items
        )
    else:
        losses = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none")
        if trainer.args.loss_type == "dft":
            losses = losses * (-losses).exp().detach()
        loss = losses.sum() / ((labels != IGNORED).sum() if items is None else items).clamp(min=1)
        if balances:
            loss = loss + balance_loss(trainer, outputs.aux_loss, items is not None)
    if balances:
        metrics["aux_loss"] = outputs.aux_loss
    return loss, outputs, metrics


def balance_loss(trainer: Any, loss: torch.Tensor, counts_items: bool) -> Any:
    batches = trainer.current_gradient_accumulation_steps if counts_items else 1
    return trainer.router_aux_loss_coef * loss / batches


def metrics_of(logits: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
    counted = labels != IGNORED
    count = counted.sum().clamp(min=1)
    entropy = logits.logsumexp(-1) - (logits.softmax(-1) * logits).sum(-1)
    return {
        "entropy": (entropy * counted).sum() / count,
        "mean_token_accuracy": (logits.argmax(-1) == labels).sum() / count,
    }


def note_metrics(trainer: Any, batches: list[dict[str, Any]], sums: dict[str, float]) -> None:
    """Where SFTTrainer.log finds them. It takes the mean over batches."""
    mode = "train" if trainer.model.training else "eval"
    for name, total in sums.items():
        trainer._metrics[mode][name] += [total / len(batches)] * len(batches)
    for inputs in batches if mode == "train" else ():
        mask = inputs.get("attention_mask")
        trainer._total_train_tokens += (
            inputs["input_ids"].numel() if mask is None else int(mask.sum())
        )
    trainer._metrics[mode]["num_tokens"] = [trainer._total_train_tokens]
