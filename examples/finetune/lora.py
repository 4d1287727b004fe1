"""LoRA with peft. The frozen base keeps its 16 bits, and the adapter alone is saved."""

import peft
import torch
from sentences import halved_sentences
from transformers import AutoModelForCausalLM, AutoTokenizer

import pipeshard

name = "HuggingFaceTB/SmolLM2-135M"
torch.manual_seed(0)
config = peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(name), config).train()
tokenizer = AutoTokenizer.from_pretrained(name, pad_token="<|endoftext|>")
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=2e-4)


def collate(texts: list[str]) -> dict[str, torch.Tensor]:
    batch = dict(tokenizer(texts, padding=True, return_tensors="pt"))
    return batch | {"labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}


texts = [" ".join(halves) for halves in halved_sentences()[:80]]
loader = torch.utils.data.DataLoader(texts, batch_size=4, collate_fn=collate)

plan = pipeshard.compile(model, optimizer, next(iter(loader)), mesh="2x1")
with plan.launch() as job:
    for batch in job.batches(loader):
        print(job.step(batch).loss)
model.save_pretrained("adapter")
