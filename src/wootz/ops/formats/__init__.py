"""Readers and writers of weight formats. Each yields or takes a `Quantized`."""
