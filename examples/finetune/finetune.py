import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import pipeshard

name = "HuggingFaceTB/SmolLM2-135M"
model = AutoModelForCausalLM.from_pretrained(name).train()
with open("/usr/share/common-licenses/GPL-3") as text:
    tokens = AutoTokenizer.from_pretrained(name)(text.read(), return_tensors="pt").input_ids[0]
rows = [{"input_ids": row, "labels": row} for row in tokens.split(64)[:80]]
loader = torch.utils.data.DataLoader(rows, batch_size=4)
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)

plan = pipeshard.compile(model, optimizer, next(iter(loader)), mesh="2x1")  # Two workers.
with plan.launch() as job:
    for batch in job.batches(loader):
        print(job.step(batch).loss)
model.save_pretrained("tuned")
