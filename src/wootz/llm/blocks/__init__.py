"""The parts that models are made of. Each declares its tensors and its state, and runs on public ops.

Shapes in this package have T tokens of B sequences, a width of C, and Hq query and Hkv KV heads of size D.
"""
