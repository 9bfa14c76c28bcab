"""A CUDA file per family of kernels, and beside it the planners that turn a call into their launches."""
