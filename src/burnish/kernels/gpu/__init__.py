"""Triton kernels, for CUDA and ROCm alike. Importing any of them needs Triton."""
