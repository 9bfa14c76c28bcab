"""The containers that models come in: safetensors folders, GGUF files, and quantized checkpoints."""
