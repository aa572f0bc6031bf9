"""CPU kernels in C for float32 and bfloat16, compiled at start-up if the system has gcc."""
