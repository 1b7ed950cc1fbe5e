#!/usr/bin/env bash
# scripts/pin.sh [UV ARGUMENTS]   remakes requirements.txt, and checks it
# scripts/pin.sh check            checks only
# The check: wheels alone satisfy the pins, for each build of JAX.
set -euo pipefail
cd "$(dirname "$0")/.."
uv=${UV:-.venv/bin/uv}
python=$(<.python-version)

if [[ ${1:-} != check ]]; then
  "$uv" pip compile pyproject.toml --quiet --universal --python-version "$python" \
    --extra dev --extra semco --extra tfds --no-header --no-annotate \
    --output-file requirements.txt "$@"
fi

for extra in heic cuda12 cuda; do
  echo "Python $python, $extra"
  pins=$(<requirements.txt)
  [[ $extra != cuda ]] || pins=$(grep -v '^jax' <<<"$pins") # That one holds JAX back.
  "$uv" pip compile - pyproject.toml <<<"$pins" --quiet --extra "$extra" \
    --python-version "$python" --python-platform x86_64-manylinux_2_28 \
    --only-binary :all: --no-binary promise >/dev/null # That one is pure Python.
done
