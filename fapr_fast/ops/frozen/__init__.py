"""Layers in inference on a CPU, with weights that are packed once, in FP32 or as integers."""
