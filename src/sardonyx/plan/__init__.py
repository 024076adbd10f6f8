"""The primitives that operators are written in, and the choices over them: fusion, layout and memory."""
