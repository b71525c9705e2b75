"""Launchers of the C++ kernels, one module an op."""
