#!/usr/bin/env bash
# scripts/pin.sh [UV ARGUMENTS]   remakes requirements.txt, and checks it
# scripts/pin.sh check            checks only
# The check: wheels alone satisfy the pins, for each Python and each build of JAX.
set -euo pipefail
cd "$(dirname "$0")/.."
uv=${UV:-.venv/bin/uv}

# The JAX with which the GPU kernel and the CUDA graph have run on hardware.
constraints='jax<=0.11.2'
# TensorFlow's wheels for Python 3.14 ask for another h5py than the ones that uv reads.
overrides="h5py<3.15; python_version < '3.14'
h5py==3.15.1; python_version >= '3.14'"

if [[ ${1:-} != check ]]; then
  "$uv" pip compile pyproject.toml --quiet --universal --python-version 3.11 \
    --extra dev --extra tfds --constraint <(echo "$constraints") \
    --override <(echo "$overrides") \
    --no-header --no-annotate --output-file requirements.txt "$@"
fi

for python in 3.11 3.12 3.13 3.14; do
  for extra in heic cuda12 cuda; do
    echo "Python $python, $extra"
    "$uv" pip compile requirements.txt pyproject.toml --quiet --extra "$extra" \
      --python-version "$python" --python-platform x86_64-manylinux_2_28 \
      --only-binary :all: --no-binary promise >/dev/null  # That one is pure Python.
  done
done
