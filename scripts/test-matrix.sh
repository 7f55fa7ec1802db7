#!/usr/bin/env bash
# Runs the live tests once for each PYTHON:TORCH pair, in an environment of its own under .tools/.
# uv finds or fetches each Python. PyPI's torch is a CUDA build, so each takes several GB.
set -uo pipefail
cd "$(dirname "$0")/.." || exit
# These start no real torch, or only torch's store.
same_everywhere=(tests/live/test_{chart,dashboards_of_a_fleet,large_jobs}.py)
failed=()
for pair in "$@"; do
  env=$PWD/.tools/matrix/${pair/:/-}
  echo "=== Python ${pair%:*}, torch ${pair#*:}"
  uv venv --quiet --allow-existing --seed --python "${pair%:*}" "$env" &&
    uv pip install --quiet --compile-bytecode --python "$env" \
      "torch==${pair#*:}.*" --editable '.[dev]' &&
    PATH=$env/bin:$PATH pytest --numprocesses=3 --dist=loadfile -q tests/live tests/drill \
      "${same_everywhere[@]/#/--ignore=}" ${ARGS:-} ||
    failed+=("$pair")
done
((${#failed[@]} == 0)) || { echo "Failed: ${failed[*]}" && exit 1; }
