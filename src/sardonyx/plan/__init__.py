"""The choices that every backend shares: fusion, layout and memory."""
