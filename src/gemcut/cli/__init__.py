"""The `gemcut` command. A subcommand imports torch only once it runs, so that help is instant."""

import io
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Annotated, Any, NoReturn

import typer

import gemcut
from gemcut.cli.bench import bench
from gemcut.cli.chat import chat
from gemcut.cli.doctor import doctor
from gemcut.cli.evaluate import evaluate
from gemcut.cli.explain import explain
from gemcut.cli.generate import generate
from gemcut.cli.listing import listing
from gemcut.cli.options import Commands
from gemcut.cli.quantize import quantize
from gemcut.cli.run import SETTINGS, run
from gemcut.cli.serve import serve

app = typer.Typer(
    cls=Commands,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(generate)
app.command()(chat)
app.command()(serve)
app.command()(quantize)
app.command("eval")(evaluate)
app.command(context_settings=SETTINGS)(run)
app.command()(explain)
app.command()(bench)
app.command()(doctor)
app.add_typer(listing, name="list")


def _show_version(asked: bool) -> None:
    if asked:
        print(f"gemcut {gemcut.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Fast quantised language models in plain PyTorch and transformers."""


def main(arguments: Sequence[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # an answer may hold what the terminal's encoding lacks
        sys.stdout.reconfigure(errors="replace")
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        try:
            _run(arguments)
        except OSError as error:
            _fail(f"{error}; check the path, the permissions and the free space")
        except gemcut.GemcutError as error:
            _fail(str(error))
        except getattr(sys.modules.get("torch"), "OutOfMemoryError", ()):
            _fail(
                "the GPU ran out of memory; free some, choose a smaller model or format, or use --device cpu"
            )


def _run(arguments: Sequence[str] | None) -> None:
    try:
        app(arguments, prog_name="gemcut")
    finally:
        _flush_output()


def _flush_output() -> None:
    """Python would otherwise meet a full disk or a closed pipe as it exits, and print a traceback."""
    try:
        if sys.stdout:
            sys.stdout.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # drops what is still buffered
        if isinstance(error, BrokenPipeError):  # the reader, such as `head`, has had enough
            raise SystemExit(1) from None
        _fail(f"cannot write to standard output ({error.strerror}); send it elsewhere")


def _show_warning(message: Warning | str, *place: Any, **more: Any) -> None:
    print(f"warning: {message}", file=sys.stderr)


def _fail(message: str) -> NoReturn:
    print(f"error: {message}", file=sys.stderr)
    raise SystemExit(1)
