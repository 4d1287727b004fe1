#!/bin/sh
# Lays out a CUDA toolkit, NCCL and cuDNN in .cache/cuda, from NVIDIA's wheels on PyPI.
set -eu
cd "$(dirname "$0")/.."

toolkit=.cache/cuda
wheels=.cache/cuda-wheels
if cmp -s .ci/cuda-requirements.txt $toolkit/requirements.txt; then
  exit 0
fi

rm -rf $toolkit
python3 -m venv --clear $wheels
$wheels/bin/pip install --quiet --disable-pip-version-check --no-cache-dir --no-deps \
  --target $wheels/files -r .ci/cuda-requirements.txt
mv $wheels/files/nvidia/cu13 $toolkit
for library in nccl cudnn; do
  mv $wheels/files/nvidia/$library/include/* $toolkit/include
  mv $wheels/files/nvidia/$library/lib/lib* $toolkit/lib
done
rm -rf $wheels

# Wheels hold no links, and the linker and nvcc look for these names.
ln -s lib $toolkit/lib64
for file in "$toolkit"/lib/lib*.so.*; do
  ln -sf "${file##*/}" "${file%%.so.*}.so"
done
cp .ci/cuda-requirements.txt $toolkit/requirements.txt
