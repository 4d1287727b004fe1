"""Cuts a text into rows of tokens, and writes them as the tensor input_ids."""

import argparse
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the model's folder, with tokenizer.json")
    parser.add_argument("text", type=Path, help="in UTF-8")
    parser.add_argument("output", type=Path)
    parser.add_argument("--seq", type=int, required=True, help="tokens in a row")
    args = parser.parse_args()

    tokenizer = Tokenizer.from_file(str(args.folder / "tokenizer.json"))
    tokens = tokenizer.encode(args.text.read_text(encoding="utf-8-sig")).ids
    if not 1 <= args.seq <= len(tokens):
        parser.error(f"--seq must be from 1 to the {len(tokens)} tokens that the text has")
    rows = len(tokens) // args.seq
    input_ids = np.array(tokens[: rows * args.seq], dtype=np.int64).reshape(rows, args.seq)
    save_file({"input_ids": input_ids}, args.output)
    print(f"{rows} rows of {args.seq} tokens")


if __name__ == "__main__":
    main()
