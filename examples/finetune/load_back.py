"""Loads fine-tuned weights with from_pretrained, checks their held-out loss, and writes text."""

import argparse
import json
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

TOLERANCE = 1e-3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="holds model.safetensors, config.json and the tokenizer")
    parser.add_argument("prompt")
    parser.add_argument("--held-out", help="the file of --eval-data")
    parser.add_argument("--metrics", type=Path, help="the file of --metrics, to compare with")
    args = parser.parse_args()
    if bool(args.held_out) != bool(args.metrics):
        parser.error("--held-out and --metrics go together")

    # On its own, from_pretrained draws a missing weight at random and goes on.
    model, report = AutoModelForCausalLM.from_pretrained(args.folder, output_loading_info=True)
    if any(report.values()):
        sys.exit(f"the weights do not fit the model: {report}")
    print("No key is missing or unexpected.")

    if args.held_out:
        printed = json.loads(args.metrics.read_text().splitlines()[-1])["eval_loss"]
        rows = load_file(args.held_out)["input_ids"]
        with torch.no_grad():
            losses = [model(input_ids=row, labels=row).loss.item() for row in rows.split(1)]
        loss = sum(losses) / len(losses)
        print(f"The held-out loss is {loss:.6f}; Pipeshard printed {printed:.6f}.")
        if not abs(loss / printed - 1) <= TOLERANCE:
            sys.exit(f"they differ by more than {TOLERANCE:.1%}")

    tokenizer = AutoTokenizer.from_pretrained(args.folder)
    inputs = tokenizer(args.prompt, return_tensors="pt")
    tokens = model.generate(**inputs, max_new_tokens=20, pad_token_id=tokenizer.eos_token_id)
    print(tokenizer.decode(tokens[0]))


if __name__ == "__main__":
    main()
