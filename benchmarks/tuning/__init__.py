"""The search behind `cute_kernels/gemm/tuning.py` and `cute_kernels/attention/tuning.py`."""
