import shutil

import pytest
from llm import samples

import wootz as wz
from wootz.llm.engine.passes import Runner


@pytest.fixture(scope="session")
def llama():
    return samples.random_llama()


@pytest.fixture(scope="session")
def llama_folder(llama, tmp_path_factory):
    return samples.save(llama, tmp_path_factory.mktemp("llama"))


@pytest.fixture
def folder(llama_folder, tmp_path):
    """A copy that a test may change."""
    return shutil.copytree(llama_folder, tmp_path / "model")


@pytest.fixture(scope="session")
def model(llama_folder):
    return wz.llm.load(llama_folder, kv_dtype="float32")


@pytest.fixture
def passes(monkeypatch):
    """Gives the number of tokens in each pass that runs."""
    counts, run = [], Runner.run

    def counting(runner, spans, *others, **options):
        counts.append(sum(len(span.ids) for span in spans))
        return run(runner, spans, *others, **options)

    monkeypatch.setattr(Runner, "run", counting)
    return counts


@pytest.fixture
def exact_products(monkeypatch):
    """Turns off int8 activations, whose rounding would hide a small fault. Gives the modes asked for."""
    linear, asked = wz.linear, set()

    def exact(*arguments, activations, **options):
        asked.add(activations)
        return linear(*arguments, **options)

    monkeypatch.setattr(wz, "linear", exact)
    return asked
