"""Options and figures that several commands share."""

from typing import Annotated, Any

from typer import Argument, Option

import gemcut

Model = Annotated[str, Argument(metavar="MODEL", help="A checkpoint folder, or a model id on Hugging Face.")]
Format = Annotated[
    str | None, Option(help="Quantise a plain model to int4, fp8 or nvfp4; dense only routes it.")
]
Device = Annotated[str | None, Option(help="cpu, cuda or cuda:N.", show_default="the GPU if there is one")]
Dtype = Annotated[str | None, Option(help="bfloat16, float16 or float32.", show_default="the checkpoint's")]
GroupSize = Annotated[
    int | None,
    Option(help="Inputs that share a scale; -1 is a whole row.", show_default="by format and layer"),
]
Symmetric = Annotated[
    bool, Option("--symmetric", help="int4 without zero points: faster, but less accurate.")
]
Head = Annotated[bool, Option("--head", help="Quantise the output head too.")]
Skip = Annotated[list[str] | None, Option(help="Leave layers of this name plain. May be repeated.")]
Expand = Annotated[bool, Option("--expand", help="Round stored weights that cannot stay packed to 16 bits.")]
Strict = Annotated[bool, Option("--strict", help="Fail if a layer would take a slow path.")]
Revision = Annotated[str | None, Option(help="A branch, tag or commit on Hugging Face.")]
TrustRemoteCode = Annotated[
    bool, Option("--trust-remote-code", help="Run the code that comes with the model.")
]


def formats_of(model: Any) -> str:
    formats = {module.format for module in model.modules() if isinstance(module, gemcut.Linear)}
    return ", ".join(sorted(formats)) or "unquantised"


def size(count: int) -> str:
    return f"{count / 1e9:.2f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"
