#!/usr/bin/env bash
# Lint, type-check and test, on Python 3.11 with the oldest supported JAX and on a newer Python with the newest.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# Print an interpreter of the first of these versions that is installed, or else fetch the first.
find_python() {
  local version candidate
  for version in "$@"; do
    for candidate in "python$version" "${PYENV_ROOT:-$HOME/.pyenv}/versions/$version".*/bin/python; do
      "$candidate" -c 'import ensurepip, sys; print(sys.executable)' 2>/dev/null && return
    done
  done
  if ! command -v micromamba >/dev/null; then
    echo "Install Python $1, or micromamba to fetch it." >&2
    return 1
  fi
  micromamba create -q -y -p "$work/python$1" -c conda-forge "python=$1" pip >&2
  echo "$work/python$1/bin/python"
}

# Copy the tree, so that each Python gets its own .venv, and put that Python first on the PATH.
enter() {
  mkdir -p "$work/$1" "$work/$1-bin"
  git -C "$root" ls-files -z --cached --others --exclude-standard | tar -C "$root" --null -T - -cf - | tar -C "$work/$1" -xf -
  printf '#!/bin/sh\nexec "%s" "$@"\n' "$2" >"$work/$1-bin/python3"
  chmod +x "$work/$1-bin/python3"
  PATH="$work/$1-bin:$PATH"
  cd "$work/$1"
}

readme_test() {
  local command
  command=$(grep -m1 '^python3 .*pytest' README.md)
  echo "+ $command"
  bash -c "$command" | tee "$work/tests.log"
  # Where the reference answers are at hand, a run that did not compare with them is no pass.
  if [ -n "${JAXVPC_REFERENCE:-}" ] && grep '^SKIPPED.*JAXVPC_REFERENCE' "$work/tests.log" >&2; then
    echo "The reference folder is there, and its tests were skipped." >&2
    return 1
  fi
  .venv/bin/python -c 'import jax, sys; print("That was Python", sys.version.split()[0], "with JAX", jax.__version__)'
}

oldest=$(find_python 3.11)
newest=$(find_python 3.13 3.14 3.12)
export PIP_QUIET=1

(
  enter newest "$newest"
  python3 -m venv .venv
  .venv/bin/pip install ".[lint]"
  .venv/bin/ruff check .
  .venv/bin/ruff format --check .
  .venv/bin/mypy
  readme_test

  # The installed copy must work away from the sources.
  mkdir "$work/elsewhere" && cd "$work/elsewhere"
  "$work/newest/.venv/bin/jaxvpc" demo
  "$work/newest/.venv/bin/pytest" -q --pyargs jaxvpc_tests.study
)
(
  enter oldest "$oldest"
  sed -n 's/^ *"jax>=\(.*\)",$/jax==\1/p' pyproject.toml >"$work/oldest.txt"
  PIP_CONSTRAINT="$work/oldest.txt" readme_test
)
