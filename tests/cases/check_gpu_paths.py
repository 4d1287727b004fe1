#!/usr/bin/env python3
"""Trains in bf16 on a GPU with every fast path, and without each, and compares with the CPU.

    check_gpu_paths.py build/bin/pipeshard

A path that is wrong is the one without which the results agree. Needs only the standard library.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

HERE = Path(__file__).resolve().parent
PATHS = ["graphs", "branches", "cudnn-attention", "cudnn-padding", "flash-attention", "fused-norms"]
PATHS += ["gelu-epilogue", "expert-tiles", "uploads", "live-rows"]
# Relative, of bf16 against float32. It rounds each value by up to 2^-8, and a loss is a mean of many.
TOLERANCES = {"loss": 2**-8, "grad_norm": 2**-5}


def jobs(folder: Path) -> dict[str, list[str]]:
    text = folder / "data.txt"
    text.write_text(Path(__file__).read_text() * 8)
    models = {
        "gpt": "gpt:layers=2,hidden=128,heads=2,seq=160,vocab=515",
        "experts": "llama:layers=1,hidden=32,heads=2,ffn=136,seq=80,experts=2,top_k=2",
    }
    found = {name: [model, f"--data={text}", "--batch=2"] for name, model in models.items()}
    for name in ("llama_padded", "bert"):
        flags = json.loads((HERE / name / "case.json").read_text())["flags"]
        found[name] = [
            f"{HERE}/{name}/model.onnx",
            f"--data={HERE}/{name}/data.safetensors",
            *(f"--{key}={value}" for key, value in flags.items() if key != "steps"),
        ]
    return found


def train(binary: str, words: list[str], without: str = "") -> list[dict]:
    with tempfile.NamedTemporaryFile("r") as metrics:
        command = [
            binary,
            "train",
            *words,
            "--mesh=1x1",
            "--microbatches=1",
            "--steps=3",
            "--optimizer=sgd",
            "--lr=0.01",
            f"--metrics={metrics.name}",
        ]
        done = subprocess.run(
            command,
            capture_output=True,
            text=True,
            env=os.environ | {"PIPESHARD_CUDA_WITHOUT": without},
        )
        if done.returncode:
            sys.exit(f"{' '.join(command)}\n{done.stderr}")
        return [json.loads(line) for line in Path(metrics.name).read_text().splitlines()]


def check(binary: str, name: str, words: list[str], paths: list[str]) -> int:
    want = train(binary, words)
    on_gpu = [*words, "--device=cuda", "--precision=bf16"]
    failed = 0
    for without in ["", *paths, ",".join(PATHS)]:
        got = train(binary, on_gpu, without)
        errors = {
            key: max(abs(a[key] / b[key] - 1) for a, b in zip(got, want, strict=True))
            for key in TOLERANCES
        }
        agrees = all(errors[key] <= TOLERANCES[key] for key in errors)
        failed += not agrees
        print(
            f"{'ok' if agrees else 'FAIL'} {name} without {without or 'nothing'}: loss {errors['loss']:.1e}, norm {errors['grad_norm']:.1e}",
            flush=True,
        )
    return failed


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("binary")
    parser.add_argument(
        "--without", nargs="*", choices=PATHS, default=PATHS, help="those to leave out one by one"
    )
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
        failed = sum(
            pool.map(lambda job: check(args.binary, *job, args.without), jobs(Path(folder)).items())
        )
    print(f"{failed} runs disagree" if failed else "Every run agrees with the CPU's")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
