#!/usr/bin/env bash
# The closer look at BUSI in docs/accuracy.md: study.sh BUSI256 UNET STUDY. Repeat the command to go on after an interruption.
set -euo pipefail
here="$(dirname "$(realpath "$0")")"
python "$here/tables.py" "$1" "$3"
ln -sfn "$(realpath "$2")" "$3/base0"
cd "$3"
mkdir -p runs

fit() { fapr fit "$2.csv" --base "$3" --out "runs/$1" --resume "${@:4}"; }
reader=(--learning-rate 4e-5 --set rate_factor=50 --set first_side=1 --set frozen_share=0)
adamw=(--precision bf16 --set decoupled_decay=true --set weight_decay=0.01)
unet=(--resume "${adamw[@]}" --arch unet --encoder tu-resnet18 --pretrained --epochs 26 --set warmup=0.3)

for k in 1 2 3 4; do
  fapr train-base "fold$k.csv" --out "base$k" "${unet[@]}"
done
for seed in 2981 3407 42; do
  fapr train-base fold0.csv --out "base0-$seed" --seed "$seed" "${unet[@]}"
done
for k in 0 1 2 3 4; do
  fit "fold$k" "fold$k" "base$k" "${reader[@]}"
  fit "fold$k-threshold" "fold$k" "base$k" --method threshold
done
for seed in 3407 42; do
  fit "seed$seed" fold0 base0 --seed "$seed" "${reader[@]}"
done
fit fp32 fold0 base0 --precision fp32 "${reader[@]}"

fapr train-base fold0.csv --out ukan --resume "${adamw[@]}" \
  --arch ukan --epochs 72 --learning-rate 1e-3 --set rate_factor=10 --set warmup=0.05
fit ukan fold0 ukan "${reader[@]}"
fit ukan-threshold fold0 ukan --method threshold
fit ukan-compact fold0 ukan --preset compact --epochs 10 --set augment=false
fit ukan-bridge fold0 ukan --method causalbridgenet --preset compact --option width=128 --option stride=4 \
  --epochs 10 --batch-size 4 --learning-rate 2e-3 --precision bf16 --set keep_best=false

python "$here/score.py" . accuracy.json
