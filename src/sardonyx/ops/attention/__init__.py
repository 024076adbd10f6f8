"""Attention and the other layers of transformers."""
