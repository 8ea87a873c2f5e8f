"""Launchers of the C++ kernels, one module per op."""
