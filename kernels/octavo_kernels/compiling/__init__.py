"""Compiles kernels before their first launch, on all cores."""
