"""Runs a decoder for a few sequences at a time. It knows the kinds of state, and no block or family."""
