"""The distributed engine: build, factor and invert the kernel, solve, and predict."""
