#!/usr/bin/env bash
# The default repair's rows of docs/performance.md: study.sh CASES RUN UNET34 UKAN, from the checkout's root.
# RUN is a default fit on a ResNet-18 U-Net, and the last two are base folders for the same cases.
set -euo pipefail
cases="$1" run="$2" cache="${CACHE:-$(mktemp -d)}"

row() { python -m benchmarks.default "$1" "$cases" "$run" "benchmarks/results/default/$2.json" --cache "$cache" "${@:3}"; }

row "ResNet-18 U-Net" 1-resnet18
row "ResNet-34 U-Net" 2-resnet34 --base "$3"
row "U-KAN" 3-ukan --base "$4"
row "Masks only" 4-masks --masks-only
row "ResNet-18 U-Net" 5-doors --doors --peers "ONNX Runtime" OpenVINO "OpenVINO FP32" "OpenVINO int8"
row "ResNet-18 U-Net with a tuned copy" 6-tuned-copy --tuned-copy --batches 1 --peers "ONNX Runtime" OpenVINO "OpenVINO FP32"
