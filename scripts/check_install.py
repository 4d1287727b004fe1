#!/usr/bin/env python3
"""Checks each way of getting Pipeshard, by building examples/package outside the checkout.

That program creates a mesh, compiles, launches workers and trains. The Python package trains in a
new environment. Nothing is installed on the machine: each way gets a temporary folder.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# Nothing may show the way to a worker program or a library.
ENVIRONMENT = {
    name: value
    for name, value in os.environ.items()
    if not name.startswith("PIPESHARD") and name not in ("LD_LIBRARY_PATH", "PYTHONPATH")
}
# Packages that bring their own gRPC, protobuf or Abseil.
NEIGHBOURS = "grpc, google.protobuf.message, onnx, torch"
TRAINING = """
torch.manual_seed(0)
model, batch = torch.nn.Linear(4, 1), torch.randn(8, 4)
loss = lambda model, x: (model(x) - x[:, :1]).square().mean()
optimizer = torch.optim.SGD(model.parameters(), 0.2)
with pipeshard.compile(model, optimizer, batch, loss=loss, mesh="2x1").launch() as job:
    job.check(batch)
    for _ in range(300):
        job.step(batch)
print(f"loss {loss(model, batch):.3f}")
"""


def run(*words: str | Path, status: int = 0) -> str:
    done = subprocess.run(
        words, env=ENVIRONMENT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    if done.returncode != status:
        sys.exit(f"{' '.join(map(str, words))} ended with {done.returncode}:\n{done.stdout}")
    return done.stdout


def expect(pattern: str, output: str) -> None:
    if not re.search(pattern, output):
        sys.exit(f"expected {pattern} in:\n{output}")


def build_and_train(folder: Path, *definitions: str) -> Path:
    """Returns the program that it built."""
    shutil.copytree(ROOT / "examples", folder / "examples")
    build = folder / "user"
    run("cmake", "-S", folder / "examples/package", "-B", build, "-GNinja", *definitions)
    run("cmake", "--build", build, "--parallel", str(len(os.sched_getaffinity(0))))
    expect(r"step 300: loss 0\.00", run(build / "train"))
    return build / "train"


def check_headers(include: Path) -> None:
    """No public header includes one that was not installed."""
    for header in include.rglob("*.h"):
        for name in re.findall(r'#include "(pipeshard/.*)"', header.read_text(encoding="utf-8")):
            if not (include / name).exists():
                sys.exit(f"{header.relative_to(include)} includes {name}, which is not public")


def check_prefix(folder: Path, prefix: Path) -> None:
    """It must work wherever it is moved to, and use its own worker program and no other."""
    prefix = prefix.rename(folder / "moved here")
    check_headers(prefix / "include")
    program = prefix / "bin/pipeshard"
    expect(r"^pipeshard \d", run(program, "--version"))
    user = build_and_train(folder, f"-DCMAKE_PREFIX_PATH={prefix}")
    program.unlink()
    expect(re.escape(str(program)), run(user, status=1))


def pack(build: Path, folder: Path, generator: str, pattern: str) -> Path:
    run("cpack", "--config", build / "CPackConfig.cmake", "-G", generator, "-B", folder / "packed")
    (package,) = (folder / "packed").glob(pattern)
    return package


def check_install(build: Path, folder: Path) -> None:
    run("cmake", "--install", build, "--prefix", folder / "prefix")
    check_prefix(folder, folder / "prefix")


def check_tar(build: Path, folder: Path) -> None:
    archive = pack(build, folder, "TGZ", "*.tar.gz")
    run("tar", "-xf", archive, "-C", folder)
    check_prefix(folder, folder / archive.name.removesuffix(".tar.gz"))


def check_deb(build: Path, folder: Path) -> None:
    package = pack(build, folder, "DEB", "*.deb")
    expect("libgrpc", run("dpkg-deb", "--field", package, "Depends"))
    run("apt-get", "install", "--simulate", package)
    run("dpkg-deb", "--extract", package, folder / "root")
    check_prefix(folder, folder / "root/usr")


def check_fetch(_build: Path, folder: Path) -> None:
    """Of the checkout's last commit, which it builds anew."""
    commit = run("git", "-C", ROOT, "rev-parse", "HEAD").strip()
    source = [f"-DPIPESHARD_GIT={ROOT.as_uri()}", f"-DPIPESHARD_TAG={commit}"]
    build_and_train(folder, *source, "-DPIPESHARD_CUDA=OFF")


def check_package(folder: Path, *source: str) -> None:
    run(sys.executable, "-m", "venv", folder)
    run(folder / "bin/pip", "install", "--no-compile", "torch", "grpcio", "onnx")
    run(folder / "bin/pip", "install", *source)
    expect(r"^pipeshard \d", run(folder / "bin/pipeshard", "--version"))
    for imports in (f"pipeshard, {NEIGHBOURS}", f"{NEIGHBOURS}, pipeshard"):
        expect(r"loss 0\.000", run(folder / "bin/python", "-Ic", f"import {imports}\n{TRAINING}"))
    tests = ["-m", "unittest", "discover", "-s", str(ROOT / "tests/distributed")]
    expect(r"\nOK", run(folder / "bin/python", *tests, "-p", "test_users.py"))


def check_wheel(_build: Path, folder: Path) -> None:
    """The one for this Python, from `make wheel`."""
    tag = "cp311" if sys.version_info < (3, 12) else "abi3"
    (wheel,) = (ROOT / "dist").glob(f"*-{tag}-*.whl")
    check_package(folder, str(wheel))


def check_pip(_build: Path, folder: Path) -> None:
    """Of the checkout's last commit, which it builds anew."""
    check_package(folder, f"git+{ROOT.as_uri()}")


WAYS: dict[str, Callable[[Path, Path], None]] = {
    "install": check_install,
    "tar": check_tar,
    "deb": check_deb,
    "fetch": check_fetch,
    "wheel": check_wheel,
    "pip": check_pip,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=ROOT / "build", help="where `make` built")
    parser.add_argument("--only", nargs="+", choices=WAYS, default=list(WAYS))
    args = parser.parse_args()
    for way in args.only:
        with tempfile.TemporaryDirectory() as folder:
            WAYS[way](args.build.resolve(), Path(folder).resolve())
        print(f"{way}: passed", flush=True)


if __name__ == "__main__":
    main()
