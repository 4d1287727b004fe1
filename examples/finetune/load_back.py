"""Loads fine-tuned weights with from_pretrained, checks that none is missing, and writes text."""

import argparse
import sys

from transformers import AutoModelForCausalLM, AutoTokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="holds model.safetensors, config.json and the tokenizer")
    parser.add_argument("prompt")
    args = parser.parse_args()

    # On its own, from_pretrained draws a missing weight at random and goes on.
    model, report = AutoModelForCausalLM.from_pretrained(args.folder, output_loading_info=True)
    if any(report.values()):
        sys.exit(f"the weights do not fit the model: {report}")
    print("No key is missing or unexpected.")

    tokenizer = AutoTokenizer.from_pretrained(args.folder)
    inputs = tokenizer(args.prompt, return_tensors="pt")
    tokens = model.generate(**inputs, max_new_tokens=20, pad_token_id=tokenizer.eos_token_id)
    print(tokenizer.decode(tokens[0]))


if __name__ == "__main__":
    main()
