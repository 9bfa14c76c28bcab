"""Whole models: tokens per second beside their peers, where the time goes, loading, and the start."""
