"""Each file here holds the cases and the bound of an op or of a family of ops, and declares their `Checker`s."""
