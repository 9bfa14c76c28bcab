import re
from pathlib import Path


def test_the_example_draws_a_token_per_row(run_python):
    (example,) = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[1] / "README.md").read_text(), re.DOTALL)
    tokens = [int(token) for token in run_python(example).strip("[]").split()]
    assert len(tokens) == 4
    assert all(0 <= token < 1000 for token in tokens)
