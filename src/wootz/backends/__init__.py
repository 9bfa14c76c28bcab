"""The backends. Each turns a validated call into a function that writes its outputs."""
