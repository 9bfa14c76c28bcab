"""Single ops at the shapes of real models, each beside the way that every peer's users would write it."""

from wootz.bench.ops import attention, linear, rowwise, sampling

CASES = [case for family in (rowwise, sampling, attention, linear) for case in family.cases()]
