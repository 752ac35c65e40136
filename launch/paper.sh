# Sourced by table1.sh to table6.sh and routes.sh: reads their flags, and defines the models that they share.
# Finished models and evaluations are reused, so an interrupted script resumes.
usage="Usage: $0 [--small] [--out=DIR] [--num=N] [--FLAG=VALUE ...]
  --small                   at the scale of a CPU; MNIST then replaces ImageNet
  --out=DIR                 default: runs/paper, or runs/paper_small
  --num=N                   samples for each row (default: 50000, or 1000; routes.sh: 10000, or 1000)
  --mnist= --cifar10= --imagenet=    data sources (default: by name)
  --lfm_dit= --lfm_unet=    LFM's ImageNet checkpoints, which Tables 2 to 6 start from
  --reference=FILE          ADM's ImageNet statistics (default: computed from the data)
  --inception= --resnet56=  weights (default: fetched)
  --config.KEY=VALUE        for every training run whose prior uses KEY
Set PGUIDE to use a pguide of your own, in place of the one in .venv.
An NVIDIA GPU is used where there is one, unless JAX_PLATFORMS=cpu."

small=false out= num= mnist=mnist cifar10=cifar10 imagenet=tfds:imagenet2012
lfm_dit= lfm_unet= reference= inception= resnet56= overrides=()
for flag in "$@"; do
  case $flag in
    --small) small=true ;;
    --config.*=*) overrides+=("$flag") ;;
    --out=* | --num=* | --mnist=* | --cifar10=* | --imagenet=* | --lfm_dit=* | --lfm_unet=* | \
      --reference=* | --inception=* | --resnet56=*)
      name=${flag%%=*} value=${flag#*=}
      printf -v "${name#--}" %s "${value/#\~\//$HOME/}"
      ;;
    -h | --help) echo "$usage" && exit ;;
    *) echo "Unknown flag $flag. $usage" >&2 && exit 2 ;;
  esac
done

exit_with_usage_error() {
  echo "$1" >&2
  exit 2
}

# The sweeps read these only after all the training.
[[ ${num:-4} =~ ^([4-9]|[1-9][0-9]{1,6})$ ]] || exit_with_usage_error "--num is $num. Pass a count from 4 to 9999999."
for name in lfm_dit lfm_unet reference inception resnet56; do
  [[ -z ${!name} || -e ${!name} ]] || exit_with_usage_error "--$name names ${!name}, which does not exist."
done
if $small && [[ -n $lfm_dit$lfm_unet$reference$inception || $imagenet != tfds:imagenet2012 ]]; then
  exit_with_usage_error "--small uses neither ImageNet nor Inception. Remove their flags."
fi

launch_directory=$(dirname "${BASH_SOURCE[0]}")
source "$launch_directory/cuda.sh"
select_cuda_extra

project_root=$(cd "$launch_directory/.." && pwd)
if [[ -z ${PGUIDE:-} ]]; then
  # In a subshell, so that relative paths keep their meaning.
  (source "$launch_directory/environment.sh"; install_with_cuda "$cuda_extra" >&2)
  PGUIDE=$project_root/.venv/bin/pguide
fi

if $small; then
  out=${out:-runs/paper_small}
  protocol=(--solver=euler --steps=20 --num="${num:-1000}")
  metric_flags=(--metrics=classifier --data="$mnist")
else
  out=${out:-runs/paper}
  protocol=(--solver=euler --steps=50 --num="${num:-50000}" ${inception:+"--inception=$inception"})
  metric_flags=(--metrics=inception --data="$imagenet" ${reference:+"--reference=$reference"})
fi
models=()

# train_model NAME CONFIG SOURCE PRIOR [FLAG ...]: adds a model to those of the next sweep.
train_model() {
  # pguide rejects a key that has no effect, so each prior gets only the overrides that apply to it.
  local flag applicable=()
  for flag in ${overrides[@]+"${overrides[@]}"}; do
    case $4:${flag#--config.} in
      standard:prior.* | standard:sample.w=* | mean:prior.min_std=*) ;;
      *) applicable+=("$flag") ;;
    esac
  done
  "$PGUIDE" train --workdir="$out/models/$1" --config="$2" --config.data.source="$3" \
    --config.prior.kind="$4" "${@:5}" ${applicable[@]+"${applicable[@]}"}
  models+=("$out/models/$1")
}

# run_sweep NAME [FLAG ...]
run_sweep() {
  "$PGUIDE" sweep --out="$out/$1" --model "${models[@]}" "${protocol[@]}" "${@:2}"
  models=()
}

# train_from_scratch NAME BACKBONE PRIOR [FLAG ...]: NAME distinguishes variants, and may be empty.
train_from_scratch() {
  local name=$3${1:+_$1}
  if ! $small; then
    "$PGUIDE" encode --data="$imagenet" --out="$out/latents"
    train_model "$2_$name" "imagenet_$2" "$out/latents" "${@:3}"
  elif [[ $2 == unet ]]; then
    train_model "mnist_$name" mnist_small "$mnist" "${@:3}"
  else
    train_model "mnist_dit_$name" mnist_small "$mnist" "$3" --config.model.kind=dit \
      --config.model.{patch_size=4,width=64,depth=3,heads=2,time_scale=30} \
      --config.train.steps=2000 "${@:4}"
  fi
}

# import_lfm BACKBONE ...: call it early, to detect a missing checkpoint before training.
import_lfm() {
  local backbone checkpoint
  for backbone in "$@"; do
    checkpoint=lfm_$backbone
    if $small; then
      continue
    elif [[ -d $out/models/$checkpoint ]]; then
      echo "Using the import in $out/models/$checkpoint. For another checkpoint, choose a new --out." >&2
    elif [[ -z ${!checkpoint} ]]; then
      exit_with_usage_error "This table starts from LFM's ImageNet checkpoint. Pass it with --$checkpoint=FILE, or add --small."
    else
      JAX_PLATFORMS=cpu "$PGUIDE" import --checkpoint="${!checkpoint}" --format=lfm \
        --out="$out/models/$checkpoint"
    fi
  done
}

# train_from_checkpoint NAME BACKBONE PRIOR [FLAG ...]: from LFM's model or, if small, our own plain one.
train_from_checkpoint() {
  local start=$out/models/lfm_$2 rate=2e-5
  if $small; then
    train_from_scratch "" "$2" standard
    local last=$((${#models[@]} - 1))
    start=${models[last]} rate=4e-3
    unset "models[last]"
  fi
  train_from_scratch "${1:+$1_}pretrained" "$2" "$3" --config.train.init_from="$start" \
    --config.train.learning_rate=$rate "${@:4}"
}

# train_backbone NAME BACKBONE PRIOR [FLAG ...]: the models of Table 2.
train_backbone() {
  if $small; then train_from_scratch "$@"; else train_from_checkpoint "$@"; fi
}
