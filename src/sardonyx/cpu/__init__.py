"""Machine code for processors: the kernel language, the targets, and a generator for each kind of kernel."""
