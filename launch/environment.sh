# Sourced by the other scripts: changes to the project's root and defines the install functions.
cd "$(dirname "${BASH_SOURCE[0]}")/.."

exit_with_error() {
  echo "$1" >&2
  exit 1
}

is_supported_python() {
  "$1" -c 'import sys; sys.exit(sys.version_info < (3, 13))' 2>/dev/null
}

# install_package REQUIREMENT [DIRECTORY]: creates the virtual environment (default: .venv) if
# necessary, and installs REQUIREMENT (such as ".[dev]") unless it is installed and current.
install_package() {
  # Not python3, which may be newer than Grain has a build for.
  local version python venv=${2:-.venv}
  version=$(<.python-version)
  python=${PYTHON:-python$version}
  if [[ ! -x $venv/bin/pip ]]; then
    is_supported_python "$python" ||
      exit_with_error "pguide-jax needs Python $version. Install it, or set its path, as in PYTHON=/opt/bin/python $0"
    "$python" -m venv "$venv"
  elif ! is_supported_python "$venv/bin/python"; then
    exit_with_error "pguide-jax needs Python $version, which $venv does not have. Remove $venv."
  elif [[ -n ${PYTHON:-} && $("$python" -V) != "$("$venv/bin/python" -V)" ]]; then
    exit_with_error "$venv has $("$venv/bin/python" -V), which is not \$PYTHON. Remove $venv, or unset PYTHON."
  fi

  local install_key
  install_key="$1 $(cksum <setup.cfg)"
  if ! grep -qsxF "$install_key" "$venv/installed"; then
    echo "Installing $1 into $venv" >&2
    "$venv/bin/python" -m pip install --quiet --editable "$1" || exit_with_error "pip could not install $1."
    echo "$install_key" >>"$venv/installed"
  fi
}

# Gives this script and its subprocesses an empty JAX compilation cache, and removes it on exit.
use_temporary_compilation_cache() {
  JAX_COMPILATION_CACHE_DIR=$(mktemp -d)
  export JAX_COMPILATION_CACHE_DIR
  trap 'rm -rf "$JAX_COMPILATION_CACHE_DIR"' EXIT
}

has_cudnn() {
  compgen -G ".venv/lib/python*/site-packages/nvidia_cudnn_cu$1-*" >/dev/null
}

# install_with_cuda EXTRA: installs into .venv with the result of select_cuda_extra, if any.
# The libraries of CUDA 12 and 13 overwrite each other, so .venv never receives both.
install_with_cuda() {
  local extra=$1
  if [[ -n $extra ]] && has_cudnn 12; then extra=cuda12; fi # Newer drivers run CUDA 12 too.
  if [[ $extra == cuda12 ]] && has_cudnn 13; then
    exit_with_error "Cannot use CUDA 12 in .venv, which has the cuDNN of CUDA 13. Remove .venv."
  fi
  install_package ".${extra:+[$extra]}"
}
