"""Helpers for the tests that launch Triton kernels."""

import contextlib

import torch


@contextlib.contextmanager
def float32_precision(name):
    """Sets CUDA's float32 matmul precision, "ieee" or "tf32", for the block."""
    matmul = torch.backends.cuda.matmul
    previous, matmul.fp32_precision = matmul.fp32_precision, name
    try:
        yield
    finally:
        matmul.fp32_precision = previous
