"""Single ops at the shapes of real models, each beside the way that every peer's users would write it."""

from wootz.bench.ops import attention, axes, experts, linear, recurrent, rowwise, sampling

CASES = [case for family in (rowwise, axes, sampling, attention, linear, recurrent, experts) for case in family.cases()]
