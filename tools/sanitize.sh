#!/usr/bin/env bash
# Runs the kernels' tests under each compute-sanitizer tool. Usage: tools/sanitize.sh [PYTHON]
set -euo pipefail
for tool in memcheck racecheck initcheck synccheck; do
  echo "== $tool"
  # cuda-bindings asks the driver for functions that it may lack, and each refusal would count as
  # an error. Python raises on every API error that matters.
  compute-sanitizer --tool "$tool" --error-exitcode 1 --report-api-errors no \
    "${1:-python}" -m pytest -q -m sanitize
done
