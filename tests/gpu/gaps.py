"""What the GPU backends decline of the ops that they have. The docs list these."""

FEATURES = ("int8 caches", "sinks", "return_lse", "values of another width than the keys", "alpha, limit and up_offset")


def is_gap(reason):
    return reason.endswith(tuple(f"does not implement {feature}" for feature in FEATURES))
