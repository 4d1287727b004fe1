"""Things that people do in PyTorch training scripts, each as a small job. PyTorch itself gives the right values."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import models
import torch
import torch.nn.functional as F
from models import Batch
from torch import nn


def sgd(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), lr=0.1)


@dataclass
class Case:
    model: nn.Module
    batches: list[Batch]
    loss: Callable[[Any, Batch], torch.Tensor] | None = None  # None: model(**batch).loss
    optimizer: Callable[[nn.Module], Any] = sgd  # One optimizer, or a list of them.
    scheduler: Callable[[Any], Any] | None = None
    clip_norm: float | None = None
    tolerance: float = 2e-3  # Of each tensor's change, in the 2-norm.
    layouts: list[str] = field(default_factory=lambda: ["one", "pipeline", "data", "tensor"])


def mlp(outputs: int = 5) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(12, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, outputs)
    )


def rows(*counts: int) -> list[Batch]:
    return [{"x": torch.randn(n, 12), "y": torch.randint(0, 5, (n,))} for n in counts or (8, 8, 8)]


def classify(model: Any, batch: Batch) -> torch.Tensor:
    return F.cross_entropy(model(batch["x"]), batch["y"])


def inside(middle: Callable[[torch.Tensor], torch.Tensor]) -> Case:
    """A classifier with `middle` applied after its first layer."""
    return Case(mlp(), rows(), lambda m, b: F.cross_entropy(m[1:](middle(m[0](b["x"]))), b["y"]))


def detach() -> Case:
    return inside(lambda h: h * h.detach() + (h.round() - h).detach())


def no_grad_block() -> Case:
    def middle(h: torch.Tensor) -> torch.Tensor:
        with torch.no_grad():
            gate = h.sigmoid()
        return h * gate

    return inside(middle)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        return -0.5 * gradient


def custom_backward() -> Case:
    return inside(Reverse.apply)


def narrowing_casts() -> Case:
    return inside(lambda h: h + (4 * h).long() + (h.detach() + 64).bfloat16().float() - 64)


def ties() -> Case:
    def middle(h: torch.Tensor) -> torch.Tensor:
        flat = h - h.detach()  # Exactly zero, with a gradient.
        return (
            h
            + flat.relu()
            + flat.abs()
            + flat.clamp(min=0)
            + torch.maximum(flat, 2 * flat)
            + flat.amax(1, True)
        )

    return inside(middle)


def in_place() -> Case:
    def middle(h: torch.Tensor) -> torch.Tensor:
        h = h.clone()
        h[:, ::2] = 0.5
        h[:, 1:4] *= 2
        return h.masked_fill_(h < -0.5, 0.0)

    return inside(middle)


def weighted_smoothed_loss() -> Case:
    weight = torch.tensor([1.0, 2.0, 0.5, 1.0, 3.0])
    return Case(
        mlp(),
        rows(),
        lambda m, b: F.cross_entropy(
            m(b["x"]), b["y"], weight, ignore_index=3, label_smoothing=0.1
        ),
    )


def frozen_and_unused() -> Case:
    """PyTorch neither updates nor decays a weight that got no gradient."""
    model = nn.ModuleDict({"body": mlp(), "spare": nn.Linear(3, 3)})
    model["body"][2].requires_grad_(False)
    return Case(
        model,
        rows(),
        lambda m, b: classify(m["body"], b),
        lambda m: torch.optim.AdamW(m.parameters(), 0.01),
    )


def only_the_head_is_optimized() -> Case:
    return Case(mlp(), rows(), classify, lambda m: torch.optim.SGD(m[4].parameters(), 0.1))


def padding_row() -> Case:
    model = nn.Sequential(nn.Embedding(5, 12, padding_idx=2), mlp())
    nn.init.normal_(model[0].weight)
    return Case(model, [{"x": torch.arange(8) % 5, "y": b["y"]} for b in rows()], classify)


def groups_and_schedule() -> Case:
    def optimizer(model: Any) -> torch.optim.Optimizer:
        head = {"params": model[4].parameters(), "lr": 0.03, "weight_decay": 0.0, "eps": 1e-4}
        return torch.optim.AdamW(
            [{"params": model[:4].parameters()}, head], 0.01, (0.9, 0.95), weight_decay=0.1
        )

    def scheduler(optimizer: Any) -> Any:  # It moves the first beta too.
        return torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.01, 0.03], total_steps=8)

    return Case(mlp(), rows(8, 8, 8, 8), classify, optimizer, scheduler, clip_norm=0.1)


def nesterov() -> Case:
    return Case(
        mlp(), rows(), classify, lambda m: torch.optim.SGD(m.parameters(), 0.1, 0.9, 0, 0.01, True)
    )


def adam_with_l2() -> Case:
    return Case(
        mlp(), rows(), classify, lambda m: torch.optim.Adam(m.parameters(), 0.01, weight_decay=0.1)
    )


def distillation() -> Case:
    def loss(model: Any, batch: Batch) -> torch.Tensor:
        with torch.no_grad():
            target = model["teacher"](batch["x"]).softmax(-1)
        return F.kl_div(model["student"](batch["x"]).log_softmax(-1), target, reduction="batchmean")

    return Case(nn.ModuleDict({"student": mlp(), "teacher": mlp()}), rows(), loss)


def contrastive() -> Case:
    """Every row meets every other in the loss."""

    def loss(model: Any, batch: Batch) -> torch.Tensor:
        a, b = (
            F.normalize(model(batch["x"]), dim=-1),
            F.normalize(model(batch["x"].flip(1)), dim=-1),
        )
        return F.cross_entropy(5 * a @ b.T, torch.arange(a.shape[0]))

    return Case(mlp(8), rows(), loss)


def batch_norm() -> Case:
    """Statistics are those of the whole batch, and the running ones move once a step."""
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3, bias=False),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.Conv2d(8, 8, 3, bias=False),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(8, 5),
    )
    batches = [{"x": torch.randn(8, 3, 8, 8) + 1, "y": b["y"]} for b in rows()]
    return Case(model, batches, classify, layouts=["one", "data", "tensor", "auto"])


def changing_shapes() -> Case:
    """Batches padded to their longest row, and a short last one."""
    model, batches = models.make("causal/llama")
    sizes = [(8, 16), (8, 11), (8, 16), (5, 7), (1, 9)]
    return Case(
        model,
        [
            {k: v[:n, :length].clone() for k, v in batches[i % 2].items()}
            for i, (n, length) in enumerate(sizes)
        ],
    )


def labels_are_the_input() -> Case:
    """One tensor under two names in the example batch, and two tensors later."""
    model, (first, second) = models.make("causal/llama")
    return Case(model, [first | {"labels": first["input_ids"]}, second])


def left_padding() -> Case:
    """The last padding token predicts the first real one, from a query that sees no key."""
    model, batches = models.make("causal/llama")
    return Case(
        model, [{name: tensor.flip(1) for name, tensor in batch.items()} for batch in batches]
    )


def gradient_checkpointing() -> Case:
    model, batches = models.make("causal/llama")
    model.gradient_checkpointing_enable()
    return Case(model, batches)


def lora() -> Case:
    import peft

    model, batches = models.make("causal/llama")
    config = peft.LoraConfig(
        r=4, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM"
    )
    return Case(peft.get_peft_model(model, config), batches)


def packed_documents() -> Case:
    """Several documents in a row, told apart by positions that start again."""
    model, _ = models.make("causal/llama")
    batches = []
    for _ in range(2):
        tokens = torch.randint(3, models.VOCABULARY, (8, 16))
        positions = torch.stack(
            [torch.cat([torch.arange(n), torch.arange(16 - n)]) for n in torch.randint(2, 15, (8,))]
        )
        batches.append(
            {
                "input_ids": tokens,
                "position_ids": positions,
                "labels": tokens.masked_fill(positions == 0, -100),
            }
        )
    return Case(model, batches, layouts=["one", "pipeline", "data", "tensor", "context"])


def balance_loss() -> Case:
    """The router's auxiliary loss is a product of two means over the whole batch."""
    model, batches = models.make("causal/mixtral")
    model.config.output_router_logits = True
    model.config.router_aux_loss_coef = model.router_aux_loss_coef = 0.5
    return Case(model, batches, layouts=["one", "data", "expert", "pipeline"])


def one_expert_takes_all() -> Case:
    model, batches = models.make("causal/mixtral")
    with torch.no_grad():
        model.model.embed_tokens.weight.add_(3.0)
        for layer in model.model.layers:
            layer.mlp.gate.weight[0].add_(0.1)
            layer.mlp.gate.weight[1].add_(0.05)
    return Case(model, batches, layouts=["one", "expert", "pipeline"])


def muon() -> Case:
    """PyTorch orthogonalizes in bfloat16, hence the tolerance."""

    def optimizers(model: nn.Module) -> list[torch.optim.Optimizer]:
        return [
            torch.optim.Muon([p for p in model.parameters() if p.ndim == 2], 0.02),
            torch.optim.AdamW([p for p in model.parameters() if p.ndim != 2], 0.01),
        ]

    return Case(mlp(), rows(32, 32, 32), classify, optimizers, tolerance=5e-2)


def moving_average_teacher() -> Case:
    """A buffer that `forward` updates in place, as in DINO's centering."""
    model = nn.ModuleDict({"student": mlp()})
    model["teacher"] = copy.deepcopy(model["student"]).requires_grad_(False)
    model.register_buffer("center", torch.zeros(5))

    def loss(m: Any, batch: Batch) -> torch.Tensor:
        target = m["teacher"](batch["x"].flip(1))
        value = F.cross_entropy(m["student"](batch["x"]), (target - m.center).softmax(-1))
        m.center.mul_(0.9).add_(0.1 * target.mean(0))
        return value

    return Case(model, rows(), loss)


HABITS = [
    detach,
    no_grad_block,
    custom_backward,
    narrowing_casts,
    ties,
    in_place,
    weighted_smoothed_loss,
    frozen_and_unused,
    only_the_head_is_optimized,
    padding_row,
    groups_and_schedule,
    nesterov,
    adam_with_l2,
    distillation,
    changing_shapes,
    labels_are_the_input,
    left_padding,
    gradient_checkpointing,
    lora,
]
COUPLED = [contrastive, batch_norm, moving_average_teacher]
