"""wootz in PyTorch: `patch` for a transformers model, and `torch.ops.wootz`, which this import registers."""

from wootz.torch import custom_ops as custom_ops
from wootz.torch.patching import patch

__all__ = ["patch"]
