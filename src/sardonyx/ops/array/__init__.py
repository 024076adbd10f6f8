"""Operators that create, move, select and convert elements."""
