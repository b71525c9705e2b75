"""Triton kernels, one module an op, with the launchers that `tilefuse.ops` calls."""
