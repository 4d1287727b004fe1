"""A ResNet learns which way stripes run. Its batch norms see the rows of both workers."""

import math

import torch
from transformers import AutoModelForImageClassification

import pipeshard

DIRECTIONS, SIZE = 4, 96

torch.manual_seed(0)
model = AutoModelForImageClassification.from_pretrained(
    "microsoft/resnet-50", num_labels=DIRECTIONS, ignore_mismatched_sizes=True
).train()
groups = [
    {"params": model.resnet.parameters()},
    {"params": model.classifier.parameters(), "lr": 0.1},
]
optimizer = torch.optim.SGD(groups, lr=1e-4, momentum=0.9, weight_decay=1e-4)


def stripes(direction: int) -> dict[str, torch.Tensor]:
    angle, places = math.pi * direction / DIRECTIONS, torch.arange(SIZE)
    across = places * math.cos(angle) + places[:, None] * math.sin(angle)
    image = torch.sin(across * (0.2 + torch.rand(()))) + 0.3 * torch.randn(3, SIZE, SIZE)
    return {"pixel_values": image, "labels": torch.tensor(direction)}


images = [stripes(i % DIRECTIONS) for i in range(160)]
loader = torch.utils.data.DataLoader(images, batch_size=16)

plan = pipeshard.compile(model, optimizer, next(iter(loader)), mesh="2x1", shard="data")
with plan.launch() as job:
    for batch in job.batches(loader):
        print(job.step(batch).loss)
model.save_pretrained("tuned")
