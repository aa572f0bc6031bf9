"""Optional fast kernels: C in `cpu/`, and Triton in `gpu/`.

Each replaces a plain PyTorch implementation in `model/`. `checks/kernels.py` enables those that
give the same results.
"""
