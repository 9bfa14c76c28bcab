"""This module plans embedding.cu."""

from wootz.backends.cuda import matrix
from wootz.backends.cuda.arguments import row, rows, tag
from wootz.backends.cuda.program import Kernel, Program
from wootz.backends.sizes import has_vectors
from wootz.core.quantized import BLOCK
from wootz.core.sizes import ceil_div
from wootz.core.spec import Spec


def embedding(program: Program, table: Spec, ids: Spec, out: Spec) -> None:
    reader = matrix.reader(table)
    output, (size, width) = tag(out, not reader.order and has_vectors(8, out)), table.shape
    common = rows(ids.expand_last()), rows(out), ids.size, size
    if reader.is_dense:
        threads = ids.size * ceil_div(reader.argument.columns, 8)
        kernel = Kernel("embedding", "embedding", (reader.element, output))
        program.launch_threads(kernel, threads, reader.argument, *common, width)
    else:
        threads, stored = ids.size * reader.argument.columns // BLOCK, reader.order.size if reader.order else width
        kernel = Kernel("embedding", "coded_embedding", (reader.type, output))
        program.launch_threads(kernel, threads, reader.argument, row(reader.order), *common, stored)
