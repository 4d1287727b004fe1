"""Preference tuning (DPO): a sentence's own end is chosen, and another's is rejected."""

import copy

import torch
import torch.nn.functional as F
from sentences import halved_sentences
from transformers import AutoModelForCausalLM, AutoTokenizer

import pipeshard

Tokens = dict[str, torch.Tensor]
BETA = 0.1

name = "HuggingFaceTB/SmolLM2-135M"
policy = AutoModelForCausalLM.from_pretrained(name, use_cache=False).train()
reference = copy.deepcopy(policy).requires_grad_(False).eval()
models = torch.nn.ModuleDict({"policy": policy, "reference": reference})
tokenizer = AutoTokenizer.from_pretrained(name, pad_token="<|endoftext|>")
optimizer = torch.optim.AdamW(policy.parameters(), lr=5e-6)


def encode(prompts: tuple[str, ...], answers: tuple[str, ...]) -> Tokens:
    spaced = [f" {answer}" for answer in answers]
    options = dict(padding=True, return_token_type_ids=True, return_tensors="pt")
    return dict(tokenizer(list(prompts), spaced, **options))  # An answer's tokens have type 1.


def collate(rows: list[tuple[str, str, str]]) -> dict[str, Tokens]:
    prompts, chosen, rejected = zip(*rows, strict=True)
    return {"chosen": encode(prompts, chosen), "rejected": encode(prompts, rejected)}


def log_likelihood(model: torch.nn.Module, tokens: Tokens) -> torch.Tensor:
    logits = model(tokens["input_ids"], tokens["attention_mask"]).logits[:, :-1].float()
    each = logits.log_softmax(-1).gather(-1, tokens["input_ids"][:, 1:, None]).squeeze(-1)
    likelihood: torch.Tensor = (each * tokens["token_type_ids"][:, 1:]).sum(-1)
    return likelihood


def loss(models: torch.nn.ModuleDict, batch: dict[str, Tokens]) -> tuple[torch.Tensor, Tokens]:
    chosen, rejected = (
        log_likelihood(models["policy"], tokens) - log_likelihood(models["reference"], tokens)
        for tokens in (batch["chosen"], batch["rejected"])
    )
    margin = BETA * (chosen - rejected)
    return -F.logsigmoid(margin).mean(), {"margin": margin.mean()}


halves = halved_sentences()[:41]
rows = [(*own, other[1]) for own, other in zip(halves, halves[1:], strict=False)]
loader = torch.utils.data.DataLoader(rows, batch_size=4, collate_fn=collate)

plan = pipeshard.compile(models, optimizer, next(iter(loader)), loss=loss, mesh="2x1", clip_norm=1)
with plan.launch() as job:
    for batch in job.batches(loader):
        result = job.step(batch)
        print(result.loss, result.metrics)
policy.save_pretrained("tuned")
