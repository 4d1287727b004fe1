"""Gives a bare wheel the libraries that it needs, and has auditwheel check and tag the result."""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from private_runtime import use_private_runtime

PLATFORM = "manylinux_2_28_x86_64"
MOST_BYTES = 60_000_000
OF_EVERY_SYSTEM = re.compile(r"ld-linux|lib(c|m|dl|rt|pthread|resolv|util|gcc_s|z)\.so")
# PyTorch brings NVIDIA's. Those for RDMA belong to a machine's drivers, and UCX can do without.
OF_THE_MACHINE = ["libcudart", "libcublasLt", "libnvrtc", "libnccl", "libcudnn"]
OF_THE_MACHINE += ["libibverbs", "librdmacm", "libmlx5", "libefa"]
NVIDIA_PACKAGES = {
    "libpipeshard_cuda12.so": ["cuda_runtime", "cublas", "cuda_nvrtc", "nccl", "cudnn"],
    "libpipeshard_cuda13.so": ["cu13", "nccl", "cudnn"],
}
UCX_MODULES = ["cma", "ib", "ib_efa", "ib_mlx5", "rdmacm"]
UCX_SETTINGS = """\
# The default way to watch mmap takes half a second at the start of each process.
UCX_MEM_MMAP_HOOK_MODE=reloc
# Modules come only from beside the library.
UCX_MODULE_DIR=/nonexistent
"""


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def private_name(soname: str) -> str:
    """The loader would take any library of the usual name that a process already has."""
    return soname.replace(".", "-pipeshard.", 1)


def carried_needs(binary: Path) -> list[str]:
    # Highway converts 16-bit floats with a newer libgcc. All others share the system's unwinder.
    also = "libgcc_s.so.1" if binary.name.startswith("libhwy") else None
    return [
        name
        for name in output_of("patchelf", "--print-needed", binary).split()
        if (name == also or not OF_EVERY_SYSTEM.match(name))
        and name.split(".")[0] not in OF_THE_MACHINE
        and not name.startswith("libuct_")  # UCX finds its modules by their usual names.
    ]


def relink(binary: Path, libraries: Path) -> list[str]:
    """Makes it find its libraries in that folder, and returns their usual names."""
    needs = carried_needs(binary)
    output_of("strip", "--strip-unneeded", binary)
    use_private_runtime(binary, [*needs, binary.name.replace("-pipeshard", "")])
    edits = [word for name in needs for word in ("--replace-needed", name, private_name(name))]
    if binary.parent == libraries:
        edits += ["--set-soname", binary.name]
    if edits:
        output_of("patchelf", *edits, binary)
    folders = sorted({".", os.path.relpath(libraries, binary.parent)})
    folders += [f"../../nvidia/{name}/lib" for name in NVIDIA_PACKAGES.get(binary.name, [])]
    search_path = ":".join(f"$ORIGIN/{folder}" for folder in folders)
    output_of("patchelf", "--force-rpath", "--set-rpath", search_path, binary)
    return needs


def add_libraries(package: Path, prefix: Path, cuda_modules: list[Path]) -> set[str]:
    """Returns the usual names of those that it has taken from the prefix."""
    libraries = package / "lib"
    (libraries / "ucx").mkdir(parents=True)
    (package / "etc/ucx").mkdir(parents=True)
    (package / "etc/ucx/ucx.conf").write_text(UCX_SETTINGS)
    waiting = [package / "bin/pipeshard", *package.glob("_core*.so")]
    waiting += [Path(shutil.copy(module, libraries)) for module in cuda_modules]
    for name in UCX_MODULES:
        waiting.append(Path(shutil.copy(prefix / f"lib/ucx/libuct_{name}.so.0", libraries / "ucx")))
    taken: set[str] = set()
    while waiting:
        for name in set(relink(waiting.pop(), libraries)) - taken:
            taken.add(name)
            waiting.append(Path(shutil.copy(prefix / "lib" / name, libraries / private_name(name))))
    return taken


def add_licenses(folder: Path, prefix: Path, libraries: set[str]) -> None:
    for path in (prefix / "conda-meta").glob("*.json"):
        record = json.loads(path.read_text(encoding="utf-8"))
        is_compiled_in = record["name"] in ("cli11", "nlohmann_json")
        if is_compiled_in or any(f"lib/{name}" in record["files"] for name in libraries):
            texts, own = (
                Path(record["extracted_package_dir"], "info/licenses"),
                folder / record["name"],
            )
            own.mkdir()
            (own / "SPDX").write_text(record["license"] + "\n")
            if texts.exists():
                shutil.copytree(texts, own, dirs_exist_ok=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("wheel", "prefix", "destination"):
        parser.add_argument(name, type=Path)
    parser.add_argument("cuda_modules", type=Path, nargs="*")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        output_of(sys.executable, "-m", "wheel", "unpack", arguments.wheel, "--dest", folder)
        tree = next(Path(folder).iterdir())
        taken = add_libraries(tree / "pipeshard", arguments.prefix, arguments.cuda_modules)
        add_licenses(next(tree.glob("*.dist-info/licenses")), arguments.prefix, taken)
        output_of(sys.executable, "-m", "wheel", "pack", tree, "--dest-dir", folder)
        options = [f"--plat={PLATFORM}", "--only-plat", f"--wheel-dir={arguments.destination}"]
        options += [f"--exclude={name}.so.*" for name in OF_THE_MACHINE]
        output_of(
            sys.executable, "-m", "auditwheel", "repair", *options, *Path(folder).glob("*.whl")
        )
    wheel = arguments.destination / arguments.wheel.name.replace("linux_x86_64", PLATFORM)
    print(f"{wheel}: {wheel.stat().st_size / 1e6:.1f} MB")
    if wheel.stat().st_size >= MOST_BYTES:
        sys.exit(f"A wheel must be under {MOST_BYTES // 10**6} MB.")


if __name__ == "__main__":
    main()
