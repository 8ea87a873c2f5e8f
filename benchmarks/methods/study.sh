#!/usr/bin/env bash
# The comparison of methods in docs/accuracy.md: study.sh DATA STUDY, from the checkout's root, on an idle machine.
# Repeat the command to go on after an interruption. Scores that benchmarks/results/methods already holds are kept:
# empty that folder to measure afresh.
set -euo pipefail
data="$(realpath "$1")" study="$2"
python -m benchmarks.methods.tables "$data" "$study"
ln -sfn "$data/unet_resnet18_busi" "$study/busi-base"
ln -sfn "$data/unet_resnet18_ddti" "$study/ddti-base"

fit() { fapr fit "$study/$1.csv" --base "$study/$2" --out "$study/runs/$1/$3" --resume "${@:4}"; }
fine_tune() { python -m benchmarks.methods.fine_tune "$study/$1.csv" "$study/$2" "$study/tuned/$1" "$3"; }

fit busi busi-base reader
fit ddti ddti-base reader
fapr train-base "$study/busi.csv" --out "$study/busi-base-second" --resume --arch unet --encoder tu-resnet18 --pretrained \
  --epochs 26 --set warmup=0.3 --set decoupled_decay=true --set weight_decay=0.01

for fold in breast{0..4}; do
  fit "$fold" busi-base reader
  fine_tune "$fold" busi-base 15  # epochs, which take as long as the default fit
  fit "$fold" busi-base compact --preset compact
done

python -m benchmarks.methods.score "$study" busi ddti breast{0..4}
python -m benchmarks.methods.timing "$study"
python -m benchmarks.methods.report
