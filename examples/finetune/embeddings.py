"""An embedding model with in-batch negatives, which span the microbatches and the stages."""

import torch
import torch.nn.functional as F
from sentences import halved_sentences
from transformers import AutoModel, AutoTokenizer

import pipeshard

Tokens = dict[str, torch.Tensor]
SCALE = 20

name = "sentence-transformers/all-MiniLM-L6-v2"
model = AutoModel.from_pretrained(name)  # train() would add dropout.
tokenizer = AutoTokenizer.from_pretrained(name)
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5)


def collate(pairs: list[tuple[str, str]]) -> list[Tokens]:
    sides = zip(*pairs, strict=True)
    return [dict(tokenizer(list(side), padding=True, return_tensors="pt")) for side in sides]


def embed(model: torch.nn.Module, tokens: Tokens) -> torch.Tensor:
    hidden = model(**tokens).last_hidden_state
    return F.normalize((hidden * tokens["attention_mask"][..., None]).sum(1))


def loss(model: torch.nn.Module, batch: list[Tokens]) -> torch.Tensor:
    scores = SCALE * embed(model, batch[0]) @ embed(model, batch[1]).T
    return F.cross_entropy(scores, torch.arange(scores.shape[0]))


loader = torch.utils.data.DataLoader(halved_sentences(), 32, collate_fn=collate, drop_last=True)

plan = pipeshard.compile(
    model, optimizer, next(iter(loader)), loss=loss, mesh="2x1", stages=2, microbatches=4
)
with plan.launch() as job:
    for _ in range(2):
        for batch in job.batches(loader):
            print(job.step(batch).loss)
model.save_pretrained("tuned")
