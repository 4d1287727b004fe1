#!/usr/bin/env python3
"""Fails if a folder of pipeshard/ includes a header that it may not use."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

# A folder may also use what its entries use.
MAY_USE = {
    "base": [],
    "proto": [],
    "rpc": ["base"],
    "mesh": ["base", "proto"],
    "plan": ["mesh"],
    "compiler": ["plan"],
    "runtime": ["plan", "rpc"],
    "worker": ["runtime"],
    "launcher": ["plan", "rpc"],
    "cli": ["compiler", "worker", "launcher"],
}
# Compiling needs no network and no device, and so neither may anything that the compiler uses.
GRPC_OR_CUDA = re.compile(r"grpc|^pipeshard/proto/worker\.|^(cuda|cublas|cudnn|nccl|nvrtc)")
INCLUDE = re.compile(r'\s*#\s*include\s*["<]([^">]+)[">]')


def usable_from(folder: str) -> set[str]:
    return {folder}.union(*(usable_from(entry) for entry in MAY_USE[folder]))


def folder_of(path: str) -> str | None:
    matches = [folder for folder in MAY_USE if path.startswith(f"pipeshard/{folder}/")]
    return max(matches, key=len, default=None)


def objection(folder: str, header: str) -> str | None:
    if ".." in header.split("/") or header.startswith("tests/"):
        return "name a header of pipeshard/ from the repository's root"
    if folder in usable_from("compiler") and GRPC_OR_CUDA.search(header):
        return "the compiler must need neither gRPC nor CUDA"
    if header.startswith("pipeshard/") and folder_of(header) not in usable_from(folder):
        return f"{folder} may use only {', '.join(sorted(usable_from(folder)))}"
    return None


def violations(root: Path) -> Iterator[str]:
    for file in sorted((root / "pipeshard").rglob("*")):
        if file.suffix not in (".h", ".cc", ".cu", ".cuh"):
            continue
        path = file.relative_to(root).as_posix()
        folder = folder_of(path)
        if folder is None:
            yield f"{path}: its folder is not in the table of {Path(__file__).name}"
            continue
        for number, line in enumerate(file.read_text(encoding="utf-8").splitlines(), 1):
            include = INCLUDE.match(line)
            if include and (reason := objection(folder, include[1])):
                yield f"{path}:{number}: includes {include[1]}: {reason}"


if __name__ == "__main__":
    sys.exit("\n".join(violations(Path(__file__).resolve().parent.parent)) or None)
