"""From the name of a model to its Decoder: find its family, match its tensors, and read them."""
