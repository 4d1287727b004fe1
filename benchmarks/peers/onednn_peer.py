"""Prints, as JSON, the best rate of the system's oneDNN for float32 products on two threads."""

import ctypes
import ctypes.util
import json
import os
import statistics
import time
from collections.abc import Callable

import numpy as np

SIZES = [(2048, 1536, 384), (2048, 384, 1536), (1920, 1920, 1920)]  # Rows, columns and depth.
REPEATS = 15


def rate_of(sgemm: Callable[..., int], rows: int, columns: int, depth: int) -> float:
    random = np.random.default_rng(0)
    shapes = [(rows, depth), (depth, columns), (rows, columns)]
    a, b, c = (random.random(shape, np.float32) for shape in shapes)
    seconds = []
    for _ in range(REPEATS):
        start = time.perf_counter()
        factors = (a.ctypes.data, depth, b.ctypes.data, columns)
        status = sgemm(b"N", b"N", rows, columns, depth, 1, *factors, 0, c.ctypes.data, columns)
        seconds.append(time.perf_counter() - start)
        if status != 0:
            raise RuntimeError(f"dnnl_sgemm gave status {status}")
    return 2 * rows * columns * depth / statistics.median(seconds)


def main() -> None:
    os.environ["OMP_NUM_THREADS"] = "2"
    sgemm = ctypes.CDLL(ctypes.util.find_library("dnnl")).dnnl_sgemm
    letter, size, scale, data = ctypes.c_char, ctypes.c_int64, ctypes.c_float, ctypes.c_void_p
    matrix = (data, size)
    sgemm.argtypes = (letter, letter, size, size, size, scale, *matrix, *matrix, scale, *matrix)
    print(json.dumps({"flops_per_second": max(rate_of(sgemm, *size) for size in SIZES)}))


if __name__ == "__main__":
    main()
