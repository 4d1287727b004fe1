#!/usr/bin/env python3
"""Prints the path and the version of each of NVIDIA's libraries, as the loader finds them."""

import ctypes
from collections.abc import Callable
from pathlib import Path


def written_by(library: ctypes.CDLL, function: str, count: int = 1) -> str:
    numbers = [ctypes.c_int() for _ in range(count)]
    library[function](*map(ctypes.byref, numbers))
    return ".".join(str(number.value) for number in numbers)


def main() -> None:
    versions: dict[str, Callable[[ctypes.CDLL], object]] = {
        "libcudart.so.13": lambda library: written_by(library, "cudaRuntimeGetVersion"),
        "libcublasLt.so.13": lambda library: library.cublasLtGetVersion(),
        "libnvrtc.so.13": lambda library: written_by(library, "nvrtcVersion", 2),
        "libnccl.so.2": lambda library: written_by(library, "ncclGetVersion"),
        "libcudnn.so.9": lambda library: library.cudnnGetVersion(),
    }
    for name, version_of in versions.items():
        version = version_of(ctypes.CDLL(name))
        mapped = Path("/proc/self/maps").read_text().splitlines()
        path = next(line.split(maxsplit=5)[-1] for line in mapped if f"/{name}" in line)
        print(f"{name:18} {version:<7} {path}")


if __name__ == "__main__":
    main()
