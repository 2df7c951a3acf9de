"""The matmul for Hopper, in Gluon. Import it only where `Gpu.runs_hopper_kernels`."""
