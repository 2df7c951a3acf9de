"""What `octavo bench kernels` times."""
