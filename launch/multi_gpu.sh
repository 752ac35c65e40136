#!/usr/bin/env bash
# Runs a pguide command on all the NVIDIA GPUs of this machine, after installing JAX for CUDA.
#
#   launch/multi_gpu.sh train --config=cifar10
#   CUDA_VISIBLE_DEVICES=0,1 launch/multi_gpu.sh sample --model=runs/cifar10
set -euo pipefail
working_directory=$PWD
source "$(dirname "$0")/cuda.sh"
source "$(dirname "$0")/environment.sh"
project_root=$PWD

[[ $# -gt 0 ]] || exit_with_error "Pass a command, as in: $0 train --config=cifar10"
select_cuda_extra
[[ -n $cuda_extra ]] || exit_with_error "$0 needs NVIDIA's driver, and a JAX_PLATFORMS that is unset or includes cuda."
install_with_cuda "$cuda_extra"
cd "$working_directory"
exec "$project_root/.venv/bin/pguide" "$@"
