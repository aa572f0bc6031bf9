"""These tests run on the GPU if there is one, and else under Triton's interpreter."""

import pytest
import torch

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
HALF = torch.bfloat16 if ON_GPU else torch.float16
"""The interpreter computes with NumPy, which has no bfloat16."""

needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
