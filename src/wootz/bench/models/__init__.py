"""Whole models: tokens per second beside llama.cpp and transformers, where the time goes, and the start."""
