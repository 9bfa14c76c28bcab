import pytest
from llm import samples
from serve.running import serving

import wootz as wz


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    return samples.save(samples.random_llama(), tmp_path_factory.mktemp("served"))


@pytest.fixture(scope="session")
def tiny(tiny_folder):
    return wz.llm.load(tiny_folder, kv_dtype="float32")


@pytest.fixture(scope="module")
def server(tiny):
    with serving(tiny) as running:
        yield running
