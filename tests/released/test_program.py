"""A program written for the release runs today, and gives the results that it gave then."""

import json

import numpy as np
from llm.samples import assert_close, random_llama, save


def test_it_gives_the_same_results(in_release, today, tmp_path):
    folder = save(random_llama(), tmp_path)
    released, current = (json.loads(run("program.py", folder)) for run in (in_release, today))
    assert current.keys() == released.keys()
    for name, expected in released.items():
        if isinstance(expected, dict) and expected["dtype"] == "float32":
            assert_close(np.array(current[name]["values"], current[name]["dtype"]), np.float32(expected["values"]))
        else:
            assert current[name] == expected, name
