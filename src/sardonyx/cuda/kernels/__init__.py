"""Emitters of Triton source, one for each kind of kernel."""
