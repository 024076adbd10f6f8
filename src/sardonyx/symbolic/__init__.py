"""The algebra of indices, sizes and values that every later stage shares."""
