"""What the GPU tests share."""

import numpy as np

import wootz as wz


def normal(shape, dtype="float32", seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(dtype)


def there(value):
    return wz.to_device(value, "cuda") if isinstance(value, np.ndarray | wz.Weight) else value


def run(op, *arguments, **options):
    """The op's result on copies of its arrays on the device, as NumPy arrays."""
    result = op(*map(there, arguments), **{name: there(value) for name, value in options.items()})
    return tuple(map(wz.to_numpy, result)) if isinstance(result, tuple) else wz.to_numpy(result)


def assert_right(op, *arguments, **options):
    wz.testing.assert_matches(op.__name__, run(op, *arguments, **options), *arguments, **options)
