"""The kernels of the softmax inside the GEMM, for `_head/in_gemm.py`. An argument of None is compiled out."""
