"""Turn a graph into a program: lower each node, plan kernels, and have a backend compile them."""
