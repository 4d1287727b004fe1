#!/usr/bin/env python3
"""Builds the manylinux wheels into dist/, with a toolchain from conda-forge."""

import argparse
import os
import shutil
import subprocess
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
ENVIRONMENTS, BUILD = ROOT / ".cache/wheel", ROOT / "build-wheel"
TOOLS = ENVIRONMENTS / "tools"
PYTHONS = ["3.11", "3.12"]
TOOLKITS = {"12": "12.8", "13": "13.0"}  # The oldest of each major version in PyTorch 2.10.
TOOLKIT = ["cuda-nvcc-impl", "cuda-cudart-dev", "cuda-nvrtc-dev", "cuda-nvtx-dev", "libcublas-dev"]
TOOLKIT += ["libcudnn-dev", "nccl"]
SETTINGS = {
    "CMAKE_BUILD_TYPE": "Release",
    "CMAKE_CXX_FLAGS_RELEASE": "-O2 -DNDEBUG",
    "CMAKE_CXX_COMPILER_LAUNCHER": "ccache",
    "PIPESHARD_BUILD_TESTS": "OFF",
    "PIPESHARD_INSTALL": "OFF",
}


def run(*command: str | Path) -> None:
    """Nothing of the caller's compiler or libraries may reach a wheel."""
    dropped = ("CFLAGS", "CXXFLAGS", "LDFLAGS", "CPATH", "CMAKE_PREFIX_PATH", "CUDAToolkit_ROOT")
    dropped_paths = ("LIBRARY_PATH", "LD_LIBRARY_PATH", "PKG_CONFIG_PATH", "PYTHONPATH")
    variables = {k: v for k, v in os.environ.items() if k not in dropped + dropped_paths} | {
        "PATH": f"{TOOLS / 'bin'}:/usr/bin:/bin",
        "CONDA_PREFIX": str(TOOLS),
        "CC": str(TOOLS / "bin/gcc"),
        "CXX": str(TOOLS / "bin/g++"),
        "CUDAHOSTCXX": str(TOOLS / "bin/g++"),
        "CCACHE_SLOPPINESS": "pch_defines,time_macros",
    }
    subprocess.run(command, env=variables, cwd=ROOT, check=True)


def install(conda: str, name: str, packages: list[str]) -> Path:
    """Makes an environment, unless it was made of these packages already."""
    folder = ENVIRONMENTS / name
    stamp = folder / "packages.txt"
    if not stamp.exists() or stamp.read_text() != " ".join(packages):
        shutil.rmtree(folder, ignore_errors=True)
        channel = ["--override-channels", "--channel=conda-forge"]
        run(conda, "create", "--yes", "--quiet", f"--prefix={folder}", *channel, *packages)
        stamp.write_text(" ".join(packages))
    return folder


def install_python(conda: str, version: str) -> Path:
    python = install(conda, f"python{version}", [f"python={version}", "pip"]) / "bin/python"
    run(python, "-m", "pip", "install", "--quiet", "-r", HERE / "requirements.txt")
    return python


def build_cuda_module(conda: str, major: str, jobs: int) -> Path:
    toolkit = install(conda, f"cuda{major}", [f"cuda-version={TOOLKITS[major]}", *TOOLKIT])
    folder = BUILD / f"cuda{major}"
    settings = SETTINGS | {
        "PIPESHARD_CUDA": "ON",
        "CUDAToolkit_ROOT": str(toolkit / "targets/x86_64-linux"),
        "CMAKE_CUDA_COMPILER": str(toolkit / "bin/nvcc"),
        "CMAKE_INCLUDE_PATH": str(toolkit / "include"),
        "CMAKE_LIBRARY_PATH": str(toolkit / "lib"),
    }
    run("cmake", "-B", folder, "-GNinja", *(f"-D{k}={v}" for k, v in settings.items()))
    run("cmake", "--build", folder, "--parallel", str(jobs), "--target", "pipeshard_cuda")
    module = BUILD / f"libpipeshard_cuda{major}.so"
    shutil.copy(folder / "lib/libpipeshard_cuda.so", module)
    return module


def build_bare_wheel(python: Path, jobs: int) -> Path:
    """One that needs the libraries of the toolchain's environment."""
    folder = BUILD / "bare"
    shutil.rmtree(folder, ignore_errors=True)
    options = [f"-Ccmake.define.{k}={v}" for k, v in (SETTINGS | {"PIPESHARD_CUDA": "OFF"}).items()]
    options += [f"-Cbuild-dir={BUILD / 'package'}", f"-Cbuild.tool-args=-j{jobs}"]
    options += ["--verbose", "--no-deps", "--no-build-isolation", f"--wheel-dir={folder}"]
    run(python, "-m", "pip", "wheel", *options, ".")
    return next(folder.glob("*.whl"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", nargs="+", choices=PYTHONS, default=PYTHONS)
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    arguments = parser.parse_args()
    conda = shutil.which("micromamba") or shutil.which("conda")
    if conda is None:
        parser.error(
            "the wheels are built with conda-forge's packages; install micromamba or conda"
        )
    lines = (HERE / "toolchain.txt").read_text(encoding="utf-8").splitlines()
    install(conda, TOOLS.name, [line for line in lines if not line.startswith("#")])
    modules = [build_cuda_module(conda, major, arguments.jobs) for major in TOOLKITS]
    for version in arguments.python:
        python = install_python(conda, version)
        bare = build_bare_wheel(python, arguments.jobs)
        run(python, HERE / "bundle.py", bare, TOOLS, ROOT / "dist", *modules)


if __name__ == "__main__":
    main()
