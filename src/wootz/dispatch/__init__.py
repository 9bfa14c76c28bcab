"""From a call of a public op to the backend that runs it, now or in a replay."""
