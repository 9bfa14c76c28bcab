"""This module plans embedding.cu."""

from wootz.backends.cuda import matrix
from wootz.backends.cuda.arguments import row, rows, tag
from wootz.backends.cuda.program import Kernel, Program
from wootz.backends.sizes import has_vectors
from wootz.core.sizes import ceil_div
from wootz.core.spec import Spec


def embedding(program: Program, table: Spec, ids: Spec, out: Spec) -> None:
    reader = matrix.reader(table)
    kernel = Kernel("embedding", "embedding", (reader.type, tag(out, not reader.order and has_vectors(8, out))))
    arguments = reader.argument, row(reader.order), rows(ids.expand_last()), rows(out), ids.size, *table.shape
    program.launch_threads(kernel, ids.size * ceil_div(reader.argument.columns, reader.chunk), *arguments)
