"""The GPU back end: CUDA kernels run through CuPy."""
