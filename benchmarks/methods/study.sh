#!/usr/bin/env bash
# The comparison of methods in docs/accuracy.md: study.sh DATA STUDY, from the checkout's root, on an idle machine.
# Repeat the command to go on after an interruption. Scores that benchmarks/results/methods already holds are kept:
# empty that folder to measure afresh.
set -euo pipefail
data="$(realpath "$1")" study="$2"
python -m benchmarks.methods.tables "$data" "$study"
ln -sfn "$data/unet_resnet18_busi" "$study/busi-base"
ln -sfn "$data/unet_resnet18_ddti" "$study/ddti-base"

fit() { fapr fit "$study/$1.csv" --base "$study/$2" --out "$study/runs/$3" --resume "${@:4}"; }
fine_tune() { python -m benchmarks.methods.fine_tune "$study/$1.csv" "$study/$2" "$study/$3" "${@:4}"; }
train() { fapr train-base "$study/$1.csv" --out "$study/$2" --resume --set decoupled_decay=true --set weight_decay=0.01 "${@:3}"; }
also_score() { mkdir -p "$study/runs/$2" && ln -sfn "../$1" "$study/runs/$2/$(basename "$1")"; }

# Fine-tuning gets the epochs that take about as long as the default fit.
for set in busi ddti; do
  fit "$set" "$set-base" "$set/reader"
  fine_tune "$set" "$set-base" "tuned/$set" 7
  fit "$set" "$set-base" "$set/compact" --preset compact
  train "$set" "$set-base-second" --arch unet --encoder tu-resnet18 --pretrained --epochs 26 --set warmup=0.3 --seed 3407
done

fit normal busi-base normal/reader
also_score normal/reader normal-elsewhere

for fold in breast{0..4}; do
  fit "$fold" busi-base "$fold/reader"
  fine_tune "$fold" busi-base "tuned/$fold" 15
  fit "$fold" busi-base "$fold/compact" --preset compact
  fit "$fold" busi-base "$fold/compact-unaugmented" --preset compact --set augment=false
done

ablate() { fit ablations busi-base "ablations/$1" --preset compact "${@:2}"; }
ablate compact
for name in no-{recovery,completion,suppression}; do
  ablate "$name" --option "ablation=$name"
done
ablate no-replay --set replay_below=0
ablate no-corruption --set corruption=0
ablate no-augmentation --set augment=false

ukan=(--arch ukan --size 128 --epochs 72 --learning-rate 1e-3 --set rate_factor=10 --set warmup=0.05)
train busi busi-ukan-128 "${ukan[@]}"
fit busi busi-ukan-128 ukan-128/paper --preset paper
fine_tune busi busi-ukan-128 busi-ukan 14 7e-4
fit busi busi-ukan ukan/paper --preset paper
train half half-ukan "${ukan[@]}"
fit half half-ukan half/seen --preset compact
fit other-half half-ukan half/unseen --preset compact
also_score half/seen random

python -m benchmarks.methods.score "$study"
python -m benchmarks.methods.timing "$study"
python -m benchmarks.methods.report
