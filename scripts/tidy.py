#!/usr/bin/env python3
"""Runs clang-tidy in parallel on the project's sources, or on the given files and folders.

It checks the units that the build compiles, which are mostly whole folders. A clean result is
remembered by a hash of the preprocessed unit, its flags, the configuration and clang-tidy's
version, so a unit is checked again only when one of these changes.
"""

import argparse
import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BUILD = ROOT / "build"
CONFIG = ROOT / ".clang-tidy"
CACHE = ROOT / ".cache" / "tidy"
FOLDERS = ("pipeshard", "python", "tests", "examples", "benchmarks")


@dataclass(frozen=True)
class Source:
    path: Path
    directory: str
    command: str

    def files(self) -> list[Path]:
        """The project's own files in this unit: none, for generated code and for nanobind's."""
        if not self.path.is_relative_to(BUILD.resolve()):
            is_ours = any(self.path.is_relative_to(ROOT / folder) for folder in FOLDERS)
            return [self.path] if is_ours else []
        if self.path.parent.name != "Unity":
            return []
        included = re.findall(r'^#include "(.*)"$', self.path.read_text(encoding="utf-8"), re.M)
        return [Path(name).resolve() for name in included]

    def compiler_and_flags(self) -> list[str]:
        # Without g++'s precompiled headers, so a unit must also compile with its own includes.
        words = shlex.split(re.sub(r" -Winvalid-pch -include \S+", "", self.command))
        return words[: words.index("-o")]  # CMake ends with: -o OBJECT -c SOURCE

    def key(self, version: bytes) -> str:
        # Comments and macros stay, since checks read both.
        text = subprocess.run(
            [*self.compiler_and_flags(), "-E", "-fdirectives-only", "-C", self.path],
            cwd=self.directory,
            capture_output=True,
        ).stdout
        parts = [version, self.command.encode(), text, CONFIG.read_bytes()]
        return hashlib.sha256(b"\0".join(parts)).hexdigest()


def project_sources() -> list[Source]:
    database = BUILD / "compile_commands.json"
    if not database.exists():
        sys.exit(f"{database} is missing; run make test first")
    entries = json.loads(database.read_text(encoding="utf-8"))
    sources = [Source(Path(e["file"]).resolve(), e["directory"], e["command"]) for e in entries]
    # clang-tidy cannot read CUDA 13, so it sees the kernels as the tests compile them for the host.
    return [source for source in sources if source.files() and " -x cu " not in source.command]


def select(sources: list[Source], paths: list[Path]) -> list[Source]:
    selected = []
    for path in paths:
        matches = [
            source
            for source in sources
            if any(file.is_relative_to(path.resolve()) for file in source.files())
        ]
        if not matches:
            sys.exit(f"the build has no source file at {path}; a header is checked with its users")
        selected += matches
    return list(dict.fromkeys(selected))


def is_clean(source: Source, version: bytes) -> bool:
    marker = CACHE / source.key(version)
    if marker.exists():
        return True
    # With -p it would run every command that compiles this file, nvcc's too.
    flags = [*source.compiler_and_flags()[1:], "-Wno-unknown-warning-option"]
    result = subprocess.run(
        ["clang-tidy", "--quiet", f"--config-file={CONFIG}", source.path, "--", *flags],
        cwd=source.directory,
        capture_output=True,
        text=True,
    )
    if result.returncode != 0:
        print(result.stdout or result.stderr, end="", flush=True)
        return False
    marker.touch()
    return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="*", type=Path, default=[ROOT])
    sources = select(project_sources(), parser.parse_args().paths)
    version = subprocess.run(["clang-tidy", "--version"], capture_output=True, check=True).stdout
    CACHE.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        clean = sum(pool.map(lambda source: is_clean(source, version), sources))
    print(f"clang-tidy: {clean} of {len(sources)} units are clean")
    return 0 if clean == len(sources) else 1


if __name__ == "__main__":
    sys.exit(main())
