"""Measures the ops and whole models beside their peers, and a custom op beside a function of the user's choice."""

from wootz.bench.custom import Comparison, compare

__all__ = ["Comparison", "compare"]
