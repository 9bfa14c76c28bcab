"""The vector layer: all that kernels know of the instruction set."""
