"""This package runs the kernels that users write. `wootz.kernel` has its public names.

Each module imports only those before it: `reads`, `faults`, `views`, `planning` and `runner`.
"""
