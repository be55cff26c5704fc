"""The names that outside programs are written against."""

import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    "path",
    [
        "availability.kernel_status",
        "backend.torch.binding.diagnostics",
        "blas.host.sgemm",
        "build.precompile",
        "controls.override",
        "errors.CheckpointError",
        "routing.GemmDispatch",
    ],
)
def test_import_gemcut_alone_reaches(path):
    code = f"import gemcut; assert {path.partition('.')[0]!r} in dir(gemcut); assert callable(gemcut.{path})"
    subprocess.run([sys.executable, "-c", code], check=True)
