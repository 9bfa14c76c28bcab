"""The `wootz` command. Results go to stdout; progress, statistics and errors go to stderr.

Every command's module is imported at the start, so each imports what is slow inside its function.
"""

import io
import sys
from typing import Annotated

import typer

import wootz as wz
from wootz.cli.bench import bench
from wootz.cli.chat import chat
from wootz.cli.check import check
from wootz.cli.generate import generate
from wootz.cli.info import info
from wootz.cli.serve import serve
from wootz.cli.terminal import notice
from wootz.core.errors import USER_ERRORS, BackendError

app = typer.Typer(
    help="Fast, checked kernels for language-model inference.",
    add_completion=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(generate)
app.command()(chat)
app.command()(serve)
app.command()(info)
app.command()(check)
app.command()(bench)


def _show_version(is_asked: bool) -> None:
    if is_asked:
        print("wootz", wz.__version__)
        raise typer.Exit


@app.callback()
def _common_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def main(args: list[str] | None = None) -> int:
    """Gives the exit status: 0 for success, 1 for a failed check or run, 2 for a wrong call."""
    sys.stderr = sys.stderr or io.StringIO()  # None if it was closed, and `print` would then write to stdout
    try:
        return app(args, prog_name="wootz", standalone_mode=False) or 0
    except typer.TyperException as error:
        message, status = error.format_message(), error.exit_code
        if context := getattr(error, "ctx", None):
            message += f" (see {context.command_path} --help)"
    except MemoryError as error:
        message, status = f"out of memory: {error}", 1
    except (*USER_ERRORS, BackendError, OSError) as error:
        message, status = str(error), 1
    notice(message)
    return status
