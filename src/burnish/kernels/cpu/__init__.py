"""Float32 CPU kernels in C, compiled at start-up if the system has gcc."""
