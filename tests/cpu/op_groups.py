"""The ops in groups whose kernels take about as long to compile, so that workers can share a vector path's work."""

from wootz.core.op import OPS

_LARGE = {"linear": ["linear"], "attention": ["attention", "paged_attention"]}
_LARGE |= {"recurrent": ["causal_conv1d", "gated_delta_rule", "ssm_scan"], "experts": ["expert_linear"]}
GROUPS = _LARGE | {"others": [op for op in OPS if not any(op in ops for ops in _LARGE.values())]}
