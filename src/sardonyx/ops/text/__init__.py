"""Operators on strings, and the regular expressions that they match."""
