#!/usr/bin/env python3
"""Fails if the folders of pipeshard/ are out of order: see "Folders" in docs/architecture.md."""

import graphlib
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

# A layer may also use what its entries use.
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
MOST_FILES_IN_A_FOLDER = 32
# Compiling needs no network and no device, and so neither may anything that the compiler uses.
GRPC_OR_CUDA = re.compile(r"grpc|^pipeshard/proto/worker\.|^(cuda|cublas|cudnn|nccl|nvrtc)")
INCLUDE = re.compile(r'\s*#\s*include\s*["<]([^">]+)[">]')


@dataclass(frozen=True)
class Include:
    path: str
    line: int
    header: str

    def __str__(self) -> str:
        return f"{self.path}:{self.line}: includes {self.header}"


def usable_from(layer: str) -> set[str]:
    return {layer}.union(*(usable_from(entry) for entry in MAY_USE[layer]))


def layer_of(path: str) -> str:
    return path.split("/")[1]


def folder_of(path: str) -> str:
    return str(PurePosixPath(path).parent)


def public_headers(root: Path) -> set[str]:
    build = (root / "pipeshard/CMakeLists.txt").read_text(encoding="utf-8")
    return {f"pipeshard/{name}" for name in re.findall(r"[\w/]+\.h\b", build)}


def includes_of(root: Path, path: str) -> Iterator[Include]:
    for number, line in enumerate((root / path).read_text(encoding="utf-8").splitlines(), 1):
        if include := INCLUDE.match(line):
            yield Include(path, number, include[1])


def objection(include: Include, public: set[str]) -> str | None:
    layer, header = layer_of(include.path), include.header
    if ".." in header.split("/") or header.startswith("tests/"):
        return "name a header of pipeshard/ from the repository's root"
    if layer in usable_from("compiler") and GRPC_OR_CUDA.search(header):
        return "the compiler must need neither gRPC nor CUDA"
    if not header.startswith("pipeshard/"):
        return None
    if layer_of(header) not in usable_from(layer):
        return f"{layer} may use only {', '.join(sorted(usable_from(layer)))}"
    if include.path in public and header not in public:
        return "a public header may use only public headers"
    return None


def cycle(includes: list[Include], public: set[str]) -> Iterator[str]:
    """Public headers keep their paths, so they count as lying below all folders of their layer."""
    uses: dict[str, dict[str, Include]] = defaultdict(dict)
    for include in includes:
        user, used = folder_of(include.path), folder_of(include.header)
        if used.startswith("pipeshard/") and used != user and include.header not in public:
            uses[user].setdefault(used, include)
    try:
        graphlib.TopologicalSorter(uses).prepare()
    except graphlib.CycleError as error:
        folders = error.args[1]
        for used, user in zip(folders, folders[1:], strict=False):
            yield f"{uses[user][used]}: these folders include each other"


def violations(root: Path) -> Iterator[str]:
    files = sorted((root / "pipeshard").rglob("*"))
    sources = [file for file in files if file.suffix in (".h", ".cc", ".cu", ".cuh")]
    paths = [file.relative_to(root).as_posix() for file in sources]
    public = public_headers(root)
    allowed = []
    for path in paths:
        if layer_of(path) not in MAY_USE:
            yield f"{path}: its folder is not in the table of {Path(__file__).name}"
            continue
        for include in includes_of(root, path):
            if reason := objection(include, public):
                yield f"{include}: {reason}"
            else:
                allowed.append(include)
    yield from cycle(allowed, public)
    for folder, count in Counter(map(folder_of, paths)).items():
        if count > MOST_FILES_IN_A_FOLDER:
            yield f"{folder}: {count} sources and headers are too many for one job; split it"


if __name__ == "__main__":
    sys.exit("\n".join(violations(Path(__file__).resolve().parent.parent)) or None)
