"""Run a language model on the public ops: `wz.llm.load(source).generate(prompt)`."""

from wootz.llm.model import Model, load
from wootz.llm.sequence import Sequence
from wootz.llm.stream import Stream

__all__ = ["Model", "Sequence", "Stream", "load"]
