"""Triton kernels for CUDA and ROCm GPUs. Importing any of these modules requires Triton."""
