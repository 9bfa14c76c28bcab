"""This module turns a Shader into its text.

WGSL has neither generics nor includes, so the files are Jinja templates.
"""

import functools
from pathlib import Path

import jinja2

from wootz.backends.webgpu.program import Shader, Traits


@functools.cache
def _templates() -> jinja2.Environment:
    loader = jinja2.FileSystemLoader(Path(__file__).with_name("kernels"))
    return jinja2.Environment(
        loader=loader, line_statement_prefix="#", undefined=jinja2.StrictUndefined, keep_trailing_newline=True
    )


def text(shader: Shader, traits: Traits) -> str:
    """A template sees the traits, the shader's options, and in `given` the names of its arrays and numbers."""
    given = [name for name, *_ in (*shader.arrays, *shader.numbers)]
    known = shader._asdict() | traits._asdict() | {"given": given}
    return _templates().get_template(f"{shader.file}.wgsl").render(known | dict(shader.options))
