"""Each family of ops has a module here, with its kernels and a planner per op."""
