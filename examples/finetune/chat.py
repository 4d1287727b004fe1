"""Chat fine-tuning with Trainer, over two workers. Only the import and `parallel` are new."""

from sentences import halved_sentences
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    TrainingArguments,
)

from pipeshard.hf import Trainer

name = "HuggingFaceTB/SmolLM2-135M"
model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
tokenizer = AutoTokenizer.from_pretrained(name, pad_token="<|endoftext|>")


def turn(beginning: str, end: str) -> dict[str, list[int]]:
    """Only the answer has labels."""
    question = f"<|im_start|>user\nGo on: {beginning}<|im_end|>\n<|im_start|>assistant\n"
    prompt, answer = tokenizer([question, f"{end}<|im_end|>"]).input_ids
    return {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}


turns = [turn(*halves) for halves in halved_sentences()]
trainer = Trainer(
    model=model,
    args=TrainingArguments(
        output_dir="tuned",
        max_steps=50,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        warmup_steps=5,
        weight_decay=0.01,
        logging_steps=1,
        eval_strategy="steps",
        eval_steps=25,
        save_strategy="no",
    ),
    train_dataset=turns[8:],
    eval_dataset=turns[:8],
    data_collator=DataCollatorForSeq2Seq(tokenizer),
    processing_class=tokenizer,
    parallel=dict(mesh="2x1", max_restarts=3),
)
trainer.train()
trainer.save_model()
