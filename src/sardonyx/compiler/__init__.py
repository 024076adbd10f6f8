"""Drives the way from a graph to programs: lower each node, plan, generate, and keep the variants."""
