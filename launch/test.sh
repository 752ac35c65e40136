#!/usr/bin/env bash
# Installs into .venv, then lints, type-checks and tests. Further flags go to pytest.
# `-m slow` runs only the slow tier, and installs PyTorch and TensorFlow for it.
set -euo pipefail
source "$(dirname "$0")/environment.sh"

# Python compiles the modules that are imported, once, instead of pip compiling all of them.
export PIP_COMPILE=0
unset PYTHONDONTWRITEBYTECODE

# All test processes and their subprocesses share the programs that any of them compiles.
export JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS=0
if [[ -z ${JAX_COMPILATION_CACHE_DIR:-} ]]; then
  use_temporary_compilation_cache
fi

extras=dev
arguments=$*
if [[ ${arguments//not slow/} == *slow* ]]; then
  extras=dev,peers,tfds
fi
if [[ $extras == dev || $arguments == *"not optimized"* ]]; then
  # These tests compile many programs and run each briefly. The others compile as users do.
  export XLA_FLAGS="--xla_cpu_opt_preset=FAST_COMPILE --xla_backend_optimization_level=0 \
--xla_cpu_parallel_codegen_split_count=1 ${XLA_FLAGS:-}"
fi
install_package ".[$extras]"
if [[ $extras == *peers* ]]; then
  # Its Inception needs no torchvision, whose wheels fit only some builds of PyTorch.
  .venv/bin/python -m pip install --quiet --no-deps torch-fidelity==0.4.0
  # JAX's CUDA compiler, without CUDA's libraries. In site-packages, every process would load it.
  version=$(.venv/bin/python -c 'import jaxlib.version as v; print(v.__version__)')
  if [[ $(uname) == Linux ]]; then
    export PGUIDE_CUDA_PLUGIN=$PWD/.venv/cuda_plugin_$version
    [[ -d $PGUIDE_CUDA_PLUGIN ]] || .venv/bin/python -m pip install --quiet --no-deps \
      --target="$PGUIDE_CUDA_PLUGIN" "jax-cuda13-pjrt==$version" "jax-cuda13-plugin==$version"
  fi
fi
if [[ $extras == dev ]]; then
  .venv/bin/ruff check .
  .venv/bin/ruff format --check .
  .venv/bin/mypy
  .venv/bin/lint-imports --no-cache
else
  set -- --no-loadscope-reorder "$@" # tests/conftest.py puts the longest files first.
fi
# Most of the time goes to compiling, which uses one core.
.venv/bin/pytest --numprocesses=2 --dist=loadfile "$@"
