#!/usr/bin/env python3
"""Times a bf16 training step of a GPT on one GPU, with Pipeshard or with PyTorch."""

import importlib.util
import json
import random
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from program import call, parser_for

PEER = Path(__file__).resolve().parent / "peers" / "torch_gpu_peer.py"
SIZES = {"hidden": 768, "layers": 12, "heads": 12, "seq": 1024, "vocab": 50304, "batch": 8}
WARMUP, STEPS = 5, 20
SKIPPED = 77


def time_ours(program: Path, sizes: dict[str, int]) -> list[float]:
    model = ",".join(f"{name}={size}" for name, size in sizes.items() if name != "batch")
    flags = (
        f"--device cuda --mesh 1x1 --precision bf16 --batch {sizes['batch']} --microbatches 1"
        f" --optimizer adamw --lr 1e-3 --weight-decay 0.01 --steps {WARMUP + STEPS}"
    )
    with tempfile.TemporaryDirectory() as folder:
        data, metrics = Path(folder, "data.txt"), Path(folder, "metrics.jsonl")
        data.write_text("".join(random.Random(0).choices("abcdefgh ", k=1 << 20)))
        call(program, "train", f"gpt:{model}", *flags.split(), "--data", data, "--metrics", metrics)
        return [json.loads(line)["step_seconds"] for line in metrics.read_text().splitlines()]


def time_torch(sizes: dict[str, int]) -> list[float]:
    if importlib.util.find_spec("torch") is None:
        print(f"{sys.executable} has no PyTorch")
        sys.exit(SKIPPED)
    words = map(str, [*sizes.values(), WARMUP + STEPS])
    done = subprocess.run([sys.executable, PEER, *words], stdout=subprocess.PIPE, text=True)
    if done.returncode != 0:
        sys.exit(done.returncode)
    seconds: list[float] | None = json.loads(done.stdout)
    if seconds is None:
        print("this PyTorch cannot use a GPU")
        sys.exit(SKIPPED)
    return seconds


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--torch", action="store_true", help="time eager PyTorch instead")
    for name, size in SIZES.items():
        parser.add_argument(f"--{name}", type=int, default=size)
    args = parser.parse_args()
    sizes = {name: getattr(args, name) for name in SIZES}
    seconds = time_torch(sizes) if args.torch else time_ours(args.program, sizes)
    name = "PyTorch (eager)" if args.torch else "Pipeshard"
    print(f"{name}: {1000 * statistics.median(seconds[WARMUP:]):.1f} ms a step")


if __name__ == "__main__":
    main()
