"""Rewriting a frozen network onto our kernels."""
