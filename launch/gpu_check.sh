#!/usr/bin/env bash
# Tests, benchmarks, trains, distils and evaluates on one GPU, and writes a report.
set -euo pipefail
all_parts=(tests sampling_speed training_speed other_speed standard gaussian table1 distill student)
usage="Usage: $0 [--small] [--out=DIR] [--FLAG=VALUE ...] [PART ...]
Runs each unfinished PART (default: all), and writes DIR/report.md. Run it again to resume.
  PART                      ${all_parts[*]}
  --small                   a dry run of a few steps, which a CPU can do
  --out=DIR                 default: runs/gpu_check, or runs/gpu_check_small
  --num=N                   samples for each setting (default: 5000)
  --distill_steps=N         default: 8000
  --cifar10=SOURCE          default: downloaded
  --resnet56= --dinov2=     weights (default: downloaded)
  --config.KEY=VALUE        for both training runs
Set PGUIDE_PYTHON to a Python that has this package, pytest and the peers, to install nothing."

exit_with_usage_error() {
  echo "$1" >&2
  exit 2
}

small=false out= num= distill_steps= cifar10=cifar10 resnet56= dinov2= overrides=() parts=()
for argument in "$@"; do
  case $argument in
    --small) small=true ;;
    --config.*=*) overrides+=("$argument") ;;
    --out=* | --num=* | --distill_steps=* | --cifar10=* | --resnet56=* | --dinov2=*)
      name=${argument%%=*} value=${argument#*=}
      printf -v "${name#--}" %s "${value/#\~\//$HOME/}"
      ;;
    -h | --help) echo "$usage" && exit ;;
    *)
      [[ " ${all_parts[*]} " == *" $argument "* ]] ||
        exit_with_usage_error "Unknown argument $argument. $usage"
      parts+=("$argument")
      ;;
  esac
done
((${#parts[@]})) || parts=("${all_parts[@]}")
for name in num distill_steps; do
  [[ ${!name:-1} =~ ^[1-9][0-9]*$ ]] ||
    exit_with_usage_error "--$name is ${!name}. Pass a positive integer."
done
[[ -z $resnet56 || -f $resnet56 ]] ||
  exit_with_usage_error "--resnet56 names $resnet56, which does not exist."

project_root=$(cd "$(dirname "$0")/.." && pwd)
python=${PGUIDE_PYTHON:-$project_root/.venv/bin/python}
peer_python=${PGUIDE_PYTHON:-$project_root/.venv/peers/bin/python}
source "$project_root/launch/cuda.sh"
select_cuda_extra
[[ -n $cuda_extra ]] || $small ||
  exit_with_usage_error "This check needs an NVIDIA GPU. For a dry run on a CPU, add --small."
export CUDA_VISIBLE_DEVICES=${CUDA_VISIBLE_DEVICES:-0}
if [[ -z ${PGUIDE_PYTHON:-} ]]; then
  ( # In a subshell, so that relative paths keep their meaning here.
    source "$project_root/launch/environment.sh"
    install_with_cuda "$cuda_extra"
    install_package ".[dev]"
    install_package ".[peers]" .venv/peers
    "$peer_python" -m pip install --quiet --no-deps torch-fidelity==0.4.0
  )
fi

if $small; then
  out=${out:-runs/gpu_check_small}
  train_flags=(--config.model.{width=8,blocks=1} --config.train.{steps=4,batch_size=8})
  train_flags+=(--config.sample.steps=2)
  distill_flags=(--steps="${distill_steps:-4}" --batch_size=8)
  speed_flags=(--batch_size=1 --steps=1 --rounds=1 --no_peers)
  sweep_flags=(--num="${num:-4}" --num_reference=10)
else
  out=${out:-runs/gpu_check}
  train_flags=() speed_flags=()
  distill_flags=(--steps="${distill_steps:-8000}" --batch_size=256)
  sweep_flags=(--num="${num:-5000}" --num_reference=10000)
fi
sweep_flags+=(--data="$cifar10" --metrics=classifier,dinov2 --classifier=resnet56)
sweep_flags+=(${resnet56:+"--resnet56=$resnet56"} ${dinov2:+"--dinov2=$dinov2"})

run_pguide() {
  "$python" -m pguide_jax.main "$@"
}

run_benchmark() {
  "$python" "$project_root/benchmarks/speed.py" --peer_python="$peer_python" --only "$@" \
    ${speed_flags[@]+"${speed_flags[@]}"}
}

# run_part PART: its standard output goes into the report.
run_part() {
  case $1 in
    tests)
      (cd "$project_root" && "$python" -m pytest -q -m "" tests/models tests/storage/test_stored_formats.py)
      ;;
    sampling_speed) run_benchmark sample ;;
    training_speed) run_benchmark train ;;
    other_speed) run_benchmark flow_map && run_benchmark decode && run_benchmark features ;;
    standard | gaussian)
      run_pguide train --config=cifar10_fast --workdir="$out/$1" --config.data.source="$cifar10" \
        --config.prior.kind="$1" ${train_flags[@]+"${train_flags[@]}"} \
        ${overrides[@]+"${overrides[@]}"} && tail -n 2 "$out/$1/logs/flow/metrics.jsonl"
      ;;
    table1)
      run_pguide sweep --model "$out/standard" "$out/gaussian" --out="$out/table1" \
        --w=0.9,1,1.1,1.2,1.5 --w_cfg=1,1.25,1.5,2,3 "${sweep_flags[@]}" &&
        cat "$out/table1/sweep.md"
      ;;
    distill)
      run_pguide distill --model="$out/standard" --out="$out/flow_map" \
        "${distill_flags[@]}" && tail -n 1 "$out/flow_map/logs/flow_map/metrics.jsonl"
      ;;
    student)
      run_pguide sweep --model="$out/flow_map" --out="$out/student" --steps=1,2,4 \
        --w_distill=1.5,2,3 "${sweep_flags[@]}" && cat "$out/student/sweep.md"
      ;;
  esac
}

write_report() {
  local part
  {
    echo "# GPU check"
    echo
    if [[ -n $cuda_extra ]]; then nvidia-smi --query-gpu=name,driver_version --format=csv,noheader; fi
    "$python" -m pip list 2>/dev/null | awk '/^(jax|pguide)/ {print $1, $2}'
    for part in "${all_parts[@]}"; do
      printf '\n## %s\n\n' "$part"
      cat "$out/parts/$part.md" 2>/dev/null || echo "Not finished."
    done
  } >"$out/report.md"
  echo "The report: $out/report.md" >&2
}

mkdir -p "$out/parts"
trap write_report EXIT
failed_parts=()
for part in "${parts[@]}"; do
  result=$out/parts/$part.md start=$SECONDS
  if [[ -e $result ]]; then
    echo "Skipping the finished part $part. To repeat it, remove $result." >&2
  elif run_part "$part" | tee "$result.partial"; then
    printf '\nThis part took %d s.\n' $((SECONDS - start)) >>"$result.partial"
    mv "$result.partial" "$result"
  else
    failed_parts+=("$part")
  fi
done
if ((${#failed_parts[@]})); then
  echo "These parts failed, with the errors above: ${failed_parts[*]}" >&2
  exit 1
fi
