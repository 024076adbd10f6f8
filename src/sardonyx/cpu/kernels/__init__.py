"""Emitters for the kernels that are not matrix products."""
