"""From a call of a public op to the backend that runs it, now or in a replay."""

# NumPy would import it within the first call, and a child forked in mid-import could never do so.
import numpy.ma  # noqa: F401
