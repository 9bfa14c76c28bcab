"""These ops update a state token by token, with the same arithmetic wherever a call begins and ends."""

from wootz.backends.cpu.kernels.recurrent.convolution import causal_conv1d
from wootz.backends.cpu.kernels.recurrent.delta_rule import gated_delta_rule
from wootz.backends.cpu.kernels.recurrent.scan import ssm_scan

__all__ = ["causal_conv1d", "gated_delta_rule", "ssm_scan"]
