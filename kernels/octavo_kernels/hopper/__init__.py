"""Kernels for Hopper's TMA and asynchronous matmuls, in Gluon. Other GPUs take the plain ones."""
