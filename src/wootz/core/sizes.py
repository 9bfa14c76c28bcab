"""Integer arithmetic on sizes."""


def ceil_div(a: int, b: int) -> int:
    """Returns how many pieces of size `b` it takes to cover `a`."""
    return (a + b - 1) // b


def round_up(a: int, multiple: int) -> int:
    """Returns the smallest multiple of `multiple` that is at least `a`."""
    return ceil_div(a, multiple) * multiple
