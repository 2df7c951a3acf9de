"""The kernels' benchmark, which `octavo bench kernels` runs. No op imports it.

cases/    each op at a real model's sizes
timing    times a case over inputs that do not fit the L2 cache
hardware  measures the device's bandwidth and matmul rate
"""
