"""The primitives that operators are defined with. A tensor is a shape and a function from index to value."""
