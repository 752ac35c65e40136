#!/usr/bin/env bash
# Quality against network passes for each guidance method, on MNIST and CIFAR-10. --help lists the flags.
set -euo pipefail
source "$(dirname "$0")/paper.sh"

if $small; then num=${num:-1000}; else num=${num:-10000}; fi

# compare_methods DATA [FLAG ...]. The two trained models are those of Table 1.
compare_methods() {
  local config=$1 prefix=$out/models/$1 flags=(--num="$num" --repeats=3 "${@:2}")
  if $small; then config+=_small; fi
  for prior in standard gaussian; do
    train_model "$1_$prior" "$config" "${!1}" $prior
  done
  "$PGUIDE" steer --model="${prefix}_standard" --out="${prefix}_steered"
  "$PGUIDE" distill --model="${prefix}_standard" --out="${prefix}_flow_map"
  "$PGUIDE" sweep --out="$out/routes/$1" --model "$prefix"_{steered,gaussian,flow_map} \
    --methods=pguide,cfg,interval_cfg,distilled --solver=ab2,flow_map --passes=1,2,4,8 "${flags[@]}"
  "$PGUIDE" sweep --out="$out/routes/$1_baseline" --model="${prefix}_standard" \
    --methods=cfg --solver=euler --steps=50 "${flags[@]}"
}

compare_methods mnist --w_cfg=1,1.1,1.25,1.5,2
compare_methods cifar10 --w_cfg=1,2,3,5,7 --metrics=classifier,dinov2 --classifier=resnet56 --resnet56="$resnet56"
