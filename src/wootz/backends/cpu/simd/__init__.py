"""The vector layer holds all that kernels know of the instruction set."""
