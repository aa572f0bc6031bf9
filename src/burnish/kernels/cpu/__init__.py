"""Float32 kernels in C, built with the system's gcc if there is one."""
