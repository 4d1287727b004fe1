"""Measures the memory of each process while 2 GiB of weights are loaded, saved and resumed.

Four workers train a chain of products whose weights lie in a file. A process's figure is the
kernel's own peak of its resident size (VmHWM). That counts mapped files too, so it is an upper
bound on anonymous memory. A worker's share is what the plan reserves for its device, and the
launcher's is nothing. It needs 6 GiB of memory and 8 GiB of disk.
"""

import filecmp
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper
from program import explain, parser_for
from safetensors.numpy import save_file

MIB = 1 << 20
LIMIT = 256 * MIB
WIDTH = 8192
LAYERS = 8  # Of 256 MiB each, so that a process that held one of them whole would fail.
BATCH = 4
JOB = ["--mesh", "4x1", "--batch", str(BATCH), "--loss", "mse", "--optimizer", "sgd"]


def write_model(folder: Path) -> None:
    random = np.random.default_rng(0)
    values = random.standard_normal((WIDTH, WIDTH), np.float32) / np.float32(WIDTH**0.5)
    weights, nodes = [], []
    with (folder / "model.data").open("wb") as data:
        for layer in range(LAYERS):
            weight = TensorProto(name=f"w{layer}", data_type=TensorProto.FLOAT, dims=values.shape)
            weight.data_location = TensorProto.EXTERNAL
            weight.external_data.add(key="location", value="model.data")
            weight.external_data.add(key="offset", value=str(data.tell()))
            np.roll(values, layer, axis=0).tofile(data)
            weights.append(weight)
            nodes.append(helper.make_node("MatMul", [f"x{layer}", weight.name], [f"x{layer + 1}"]))
    first, last = (
        helper.make_tensor_value_info(f"x{layer}", TensorProto.FLOAT, ["batch", WIDTH])
        for layer in (0, LAYERS)
    )
    graph = helper.make_graph(nodes, "chain", [first], [last], weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)])
    onnx.save(model, folder / "model.onnx")
    rows = random.standard_normal((2, BATCH, WIDTH), np.float32)
    save_file({"x0": rows[0], "labels": rows[1]}, folder / "data.safetensors")


def read_peaks(launcher: int, peaks: dict[int, int]) -> None:
    """Updates the peaks of the launcher and its children, by process id."""
    try:
        children = Path(f"/proc/{launcher}/task/{launcher}/children").read_text().split()
        for process in [launcher, *map(int, children)]:
            if peak := re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{process}/status").read_text()):
                peaks[process] = int(peak[1]) * 1024
    except (FileNotFoundError, ProcessLookupError):
        return  # A process has ended, and its last reading stands.


def measure(program: Path, folder: Path, name: str, shares: list[int], *words: str) -> bool:
    """Runs one command, prints its row, and returns whether every process kept to the limit."""
    peaks: dict[int, int] = {}
    with subprocess.Popen([program, *words], cwd=folder, stdout=subprocess.DEVNULL) as launcher:
        while launcher.poll() is None:
            read_peaks(launcher.pid, peaks)
            time.sleep(0.01)
    own = peaks.pop(launcher.pid)
    if launcher.returncode != 0 or len(peaks) != len(shares):
        sys.exit(f"{name}: status {launcher.returncode}, with {len(peaks)} workers")
    # Workers start in the order of their hosts.
    excess = max(
        (peak - share for peak, share in zip(peaks.values(), shares, strict=True)), default=0
    )
    workers = f"{max(shares) / MIB:.0f} MiB | {excess / MIB:.0f} MiB" if shares else " | "
    print(f"| {name} | {own / MIB:.0f} MiB | {workers} |", flush=True)
    return max(own, excess) <= LIMIT


def train(program: Path, folder: Path, name: str, layout: list[str], *flags: str) -> bool:
    subprocess.run(
        [program, "compile", "model.onnx", *JOB, *layout, "-o", "plan"],
        cwd=folder,
        check=True,
        stdout=subprocess.DEVNULL,
    )
    stages = explain(program, folder / "plan")["stages"]
    shares = {device: stage["peak_bytes"] for stage in stages for device in stage["devices"]}
    words = ["run", "plan", "--data", "data.safetensors", "--save", "saved.safetensors", *flags]
    words += ["--checkpoint", "checkpoints", "--checkpoint-keep", "1"]
    return measure(program, folder, name, [shares[device] for device in range(4)], *words)


def main() -> None:
    program = parser_for(__doc__).parse_args().program.resolve()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_model(folder)
        print("| Run | Launcher | A worker's share | Most above its share |\n|---|---|---|---|")
        tensor = ["--stages", "1", "--shard", "tensor"]
        stages = ["--stages", "4", "--microbatches", "1"]
        kept = [
            train(
                program,
                folder,
                "Load, step, checkpoint and save, with `--shard tensor`",
                tensor,
                "--steps",
                "1",
            ),
            train(
                program,
                folder,
                "Resume that checkpoint as `--stages 4`, step, checkpoint and save",
                stages,
                "--steps",
                "2",
                "--resume",
            ),
            measure(
                program,
                folder,
                "`pipeshard weights`",
                [],
                "weights",
                "checkpoints",
                "-o",
                "extracted",
            ),
        ]
        if not filecmp.cmp(folder / "saved.safetensors", folder / "extracted", shallow=False):
            sys.exit("the checkpoint's weights differ from the saved ones")
    if not all(kept):
        sys.exit(f"a process held more than its share plus {LIMIT // MIB} MiB")


if __name__ == "__main__":
    main()
