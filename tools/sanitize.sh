#!/usr/bin/env bash
# Runs the kernels' tests under each compute-sanitizer tool. Usage: tools/sanitize.sh [PYTHON]
set -euo pipefail
for tool in memcheck racecheck initcheck synccheck; do
  echo "== $tool"
  compute-sanitizer --tool "$tool" --error-exitcode 1 "${1:-python}" -m pytest -q -m sanitize
done
