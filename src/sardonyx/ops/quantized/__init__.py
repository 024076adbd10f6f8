"""Layers that compute on quantised codes."""
