"""Records a patched model's decode step by running its own code once, and replays it with no Python in its layers."""
