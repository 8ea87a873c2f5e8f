"""Triton kernels and their launchers, one module per op. Importing this package does not load Triton."""
