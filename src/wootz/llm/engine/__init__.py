"""Runs a decoder for many requests at a time. It knows the kinds of state, and no block or family."""
