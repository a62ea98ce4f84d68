"""The GPU back end: CUDA kernels run through CuPy."""

from poolq_worker.engine.cuda.home import spare_read_only_home

spare_read_only_home()
