#!/usr/bin/env python3
"""Packs BUILD/pipeshard-gpu.tar.xz: the program, the Python package, tests, and their libraries."""

import argparse
import re
import subprocess
import sys
import tarfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
NAME = "pipeshard-gpu"
MOST_BYTES = 50_000_000
BUILT = ["bin/pipeshard", "bin/kernel_test", "bin/devices_test", "lib/libpipeshard_cuda.so"]
SOURCES = {
    "scripts/gpu_check.py": "check",
    "docs/gpu-testing.md": "README.md",
    "LICENSE": "LICENSE",
    "tests/cases": "cases",
    "python/pipeshard": "python/pipeshard",
    "tests/distributed": "distributed",
    "tests/python/zoo": "zoo",
    "benchmarks/gpu_step.py": "benchmarks/gpu_step.py",
    "benchmarks/program.py": "benchmarks/program.py",
    "benchmarks/gpu_works.py": "benchmarks/gpu_works.py",
    "scripts/export_hf.py": "scripts/export_hf.py",
    "scripts/gpu_libraries.py": "scripts/gpu_libraries.py",
    "benchmarks/gpu_peer.py": "benchmarks/gpu_peer.py",
}
# Those of the C library and of NVIDIA come from the machine that runs the bundle.
NOT_CARRIED = re.compile(r"lib(c|m|dl|rt|pthread|resolv|cuda\w*|cublas\w*|cudnn\w*|nccl|nv\w+)\.so")


def libraries_of(binary: Path) -> dict[str, Path]:
    listing = subprocess.run(["ldd", binary], capture_output=True, text=True, check=True).stdout
    found = re.findall(r"^\s*(lib\S+) => (/\S+)", listing, re.MULTILINE)
    return {f"lib/{name}": Path(path) for name, path in found if not NOT_CARRIED.match(name)}


def without_caches(entry: tarfile.TarInfo) -> tarfile.TarInfo | None:
    if entry.name.endswith("__pycache__"):
        return None
    entry.uid = entry.gid = 0
    entry.uname = entry.gname = "root"
    return entry


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    build = parser.parse_args().build
    files = {name: ROOT / source for source, name in SOURCES.items()}
    (extension,) = build.glob("python/pipeshard/_core.*.so")
    for name in [*BUILT, str(extension.relative_to(build))]:
        files |= {name: build / name, **libraries_of(build / name)}
    archive = build / f"{NAME}.tar.xz"
    with tarfile.open(archive, "w:xz", preset=1, dereference=True) as tar:
        for name, path in sorted(files.items()):
            tar.add(path, f"{NAME}/{name}", filter=without_caches)
    size = archive.stat().st_size
    print(f"{archive}: {size / 1e6:.1f} MB")
    if size >= MOST_BYTES:
        sys.exit(f"The bundle must be under {MOST_BYTES // 10**6} MB.")


if __name__ == "__main__":
    main()
