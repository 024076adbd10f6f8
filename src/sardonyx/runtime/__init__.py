"""Runs compiled programs. Of the heavy libraries it imports only NumPy and llvmlite."""
