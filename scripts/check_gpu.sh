#!/usr/bin/env bash
# The tests and the benchmark on a real NVIDIA card, after: pip install -e '.[cuda,test,bench]'
# The benchmark prints each case as it ends, and is stopped so that the whole takes under ten minutes.
set -euo pipefail
cd "$(dirname "$0")/.."
export JAX_PLATFORMS=cuda,cpu XLA_PYTHON_CLIENT_PREALLOCATE=false

python -c 'from autotune.core.runtime import devices; assert devices.platform() == "cuda", "JAX finds no GPU"'
timeout 150 python -m pytest -n 4 tests/test_gpu_serving.py
timeout $((590 - SECONDS)) python benchmarks/suites.py CORE WIDE --budget 3 --rounds 7 "$@"
