"""`gemcut doctor`."""

import json
from collections.abc import Iterator
from typing import Annotated, Any

import typer


def doctor(
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
) -> None:
    """Say what is installed, what is wrong, and the command that mends it."""
    from gemcut.backend.torch.checkup import examine

    report = examine()
    print(json.dumps(report, indent=1) if as_json else "\n".join(_lines(report)))
    raise typer.Exit(0 if report["ok"] else 1)


def _lines(report: dict[str, Any]) -> Iterator[str]:
    for label, value in _facts(report):
        yield f"{label:<13}{value}"
    for kind, findings in (("note", report["notes"]), ("problem", report["problems"])):
        for finding in findings:
            yield f"\n{kind}: {finding['text']}\n    $ {finding['command']}"
    if report["ok"]:
        yield (
            "\nThe kernels can run on the GPU."
            if report["binding"]["usable"]
            else "\ngemcut runs on the CPU."
        )


def _facts(report: dict[str, Any]) -> Iterator[tuple[str, str]]:
    yield "gemcut", f"{report['gemcut']}, on Python {report['python']}"
    yield from ((name, version) for name, version in report["packages"].items() if version)
    yield "driver", f"for CUDA up to {report['driver']}" if report["driver"] else "none"
    yield "GPUs", ", ".join(f"{gpu['name']} ({gpu['capability']})" for gpu in report["gpus"]) or "none"
    core, nvcc = report["core"], report["nvcc"]
    yield "core", f"{core['path']} ({core['origin']})" if core else "none"
    if core and core["rejection"]:
        yield "", f"built here, since {core['rejection']}"
    if core and "cuda" in core:
        code = [f"sm_{arch}" for arch in core["archs"]] + [f"PTX {arch}" for arch in core["ptx"]]
        yield "", f"CUDA {core['cuda']}: {', '.join(code)}"
    if core and core.get("runs"):
        yield "", f"runs its code for {', '.join(core['runs'])}"
    yield "shim", report["binding"]["shim"]
    if report["cublas"]:
        yield "cuBLAS", report["cublas"]
    yield "nvcc", f"{nvcc['path']} ({nvcc['version']})" if nvcc else "none"
    yield "cache", report["cache"]
    yield from (("setting", f"{name}={value}") for name, value in report["settings"].items())
