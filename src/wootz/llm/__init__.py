"""Run a language model on the public ops: `wz.llm.load(source).generate(prompt)`."""

# NumPy would import it within the first request, and a child forked in mid-import could never do so.
import numpy.random  # noqa: F401

from wootz.llm.generation import Completion
from wootz.llm.loader import load
from wootz.llm.model import Model
from wootz.llm.sequence import Sequence
from wootz.llm.stream import Stream

__all__ = ["Completion", "Model", "Sequence", "Stream", "load"]
