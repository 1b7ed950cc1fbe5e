#!/usr/bin/env bash
# ./run.sh [ARGUMENTS]   installs into .venv and trains; the digits by default
# ./run.sh test          installs, lints, type-checks and tests
# ./run.sh setup         installs only
# PYTHON chooses the interpreter. If it is not that of .python-version, uv gets that one.
# FULLMATCH_EXTRA chooses the build of JAX: cuda, cuda12, tpu, or empty for the CPU.
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
bin=$root/.venv/bin
version=$(<"$root/.python-version")

is_our_python() { [[ $("$1" --version 2>/dev/null) == "Python $version".* ]]; }

install() {
  if [[ -x $bin/pip ]] && ! is_our_python "$bin/python"; then
    echo "$root/.venv is not of Python $version. Remove it, and run this again." >&2
    exit 1
  elif [[ ! -x $bin/pip ]]; then
    local python=${PYTHON:-python3}
    if [[ -z ${PYTHON:-} ]] && is_our_python "python$version"; then
      python=python$version
    fi
    if is_our_python "$python"; then
      "$python" -m venv "$root/.venv"
    else
      local tools
      tools=$(mktemp -d)
      "$python" -m pip install --quiet --target "$tools" uv
      "$tools/bin/uv" venv --quiet --seed --python "$version" "$root/.venv"
      rm -r "$tools"
    fi
  fi
  # Install again only if the requirements, the place or the hardware have changed.
  local extra wanted stamp=$root/.venv/installed
  extra=${FULLMATCH_EXTRA-$("$bin/python" -I "$root/fullmatch_jax/runtime/hardware.py")}
  wanted="$(cat "$root/requirements.txt" "$root/pyproject.toml" | cksum) $root $extra"
  if [[ ! -f $stamp || $(<"$stamp") != "$wanted" ]]; then
    echo "Installing into $root/.venv for ${extra:-the CPU}" >&2
    "$bin/python" -m pip install --quiet --requirement "$root/requirements.txt"
    # Apart, since an extra may hold JAX back.
    "$bin/python" -m pip install --quiet --editable "$root${extra:+[$extra]}"
    echo "$wanted" >"$stamp"
  fi
}

install
case ${1:-} in
  setup) ;;
  test)
    cd "$root"
    "$bin/ruff" check .
    "$bin/ruff" format --check .
    "$bin/mypy"
    "$bin/lint-imports" --no-cache --no-logo
    exec "$bin/python" -m pytest --numprocesses=2 "${@:2}"
    ;;
  *) exec "$bin/python" -m fullmatch_jax.main "$@" ;;
esac
