"""A file per family of ops: its kernels, and for each op a planner of the same name that launches them."""
