"""`gemcut run`."""

import os
import shutil
import signal
import sysconfig
from itertools import takewhile
from pathlib import Path
from typing import Annotated

from typer import Argument

from gemcut.errors import ArgumentError

STARTUP = Path(__file__).with_name("startup")  # holds the sitecustomize.py that every Python process imports
# The command's own options must reach it unread.
SETTINGS = {"allow_interspersed_args": False}


def run(
    command: Annotated[list[str], Argument(metavar="COMMAND ...", help="Such as `python eval.py`.")],
) -> None:
    """Run a Python program in which from_pretrained opens quantised checkpoints through gemcut."""
    # gemcut's own environment comes first, so that it need not be active.
    search = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    if (program := shutil.which(command[0], path=search)) is None:
        remedy = (
            f"run a script as `gemcut run python {command[0]}`"
            if command[0].endswith(".py")
            else "check its name"
        )
        raise ArgumentError(f"there is no program {command[0]!r}; {remedy}")
    if Path(program).name.startswith("python") and (flag := _isolating_flag(command[1:])):
        raise ArgumentError(
            f"Python's -{flag} would keep gemcut out; leave it out, or call gemcut.patch_transformers()"
        )
    paths = [str(STARTUP), *filter(None, [os.environ.get("PYTHONPATH")])]
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and the program would inherit that
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execve(program, [program, *command[1:]], os.environ | {"PYTHONPATH": os.pathsep.join(paths)})
    except OSError as error:
        raise ArgumentError(f"cannot run {program} ({error.strerror}); name its interpreter first") from error


def _isolating_flag(arguments: list[str]) -> str | None:
    """-E, -I or -S among the interpreter's own options. Each keeps it from importing our sitecustomize."""
    words = iter(arguments)
    for word in takewhile(lambda word: word.startswith("-") and word != "-", words):
        for place, letter in enumerate(word[1:], 2):
            if letter in "EIS":
                return letter
            if letter in "cm-":  # the rest is the program's
                return None
            if letter in "WX":  # these take a value, in this word or the next
                if place == len(word):
                    next(words, None)
                break
    return None
