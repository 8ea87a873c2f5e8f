#!/usr/bin/env bash
# The comparison of methods in docs/accuracy.md: study.sh DATA STUDY, from the checkout's root, on an idle machine.
# Repeat the command to go on after an interruption.
set -euo pipefail
data="$(realpath "$1")" study="$2"
python -m benchmarks.methods.tables "$data" "$study"
ln -sfn "$data/unet_resnet18_busi" "$study/busi-base"
ln -sfn "$data/unet_resnet18_ddti" "$study/ddti-base"

fit() { fapr fit "$study/$1.csv" --base "$study/$2" --out "$study/runs/$1/$3" --resume "${@:4}"; }
# Its epochs take about as long as the default fit.
fine_tune() { python -m benchmarks.methods.fine_tune "$study/$1.csv" "$study/$2" "$study/tuned/$1" "$3"; }
adamw=(--resume --precision bf16 --set decoupled_decay=true --set weight_decay=0.01)
narrow=(--preset compact --option 'architecture={"widths": [16, 16, 16, 8, 8], "head_width": 8}')

for set in busi ddti; do
  fit "$set" "$set-base" reader
  fine_tune "$set" "$set-base" 5
  fapr train-base "$study/$set.csv" --out "$study/$set-base-second" "${adamw[@]}" \
    --arch unet --encoder tu-resnet18 --pretrained --epochs 26 --set warmup=0.3
done
fit normal busi-base reader

for fold in breast{0..4}; do
  fit "$fold" busi-base reader
  fine_tune "$fold" busi-base 16
  fit "$fold" busi-base compact --preset compact
  fit "$fold" busi-base unaugmented --preset compact --set augment=false
done
fit breast1 busi-base narrow "${narrow[@]}"
fit breast1 busi-base narrow-unaugmented "${narrow[@]}" --set augment=false

fit ablations busi-base compact --preset compact
fit ablations busi-base no-replay --preset compact --set replay_below=0
fit ablations busi-base no-corruption --preset compact --set corruption=0
for ablation in no-{recovery,completion,suppression}; do
  fit ablations busi-base "$ablation" --preset compact --option ablation="$ablation"
done

python -m benchmarks.methods.score "$study" benchmarks/results/methods.json
python -m benchmarks.methods.chart "$study"
