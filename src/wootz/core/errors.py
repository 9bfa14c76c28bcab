"""Errors and warnings beyond ValueError and TypeError."""


class UnsupportedError(RuntimeError):
    """The named backend or device is absent, or declines the call."""


class BackendError(RuntimeError):
    """A backend accepted a call and then failed."""


class FallbackWarning(UserWarning):
    """A call runs on another backend than the first that has its op."""
