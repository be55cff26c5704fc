"""`gemcut quantize`."""

from typing import Annotated

from typer import Option

import gemcut
from gemcut.cli import options
from gemcut.errors import ArgumentError


def quantize(
    source: options.Model,
    format: Annotated[str, Option(help="int4, int8, fp8, nvfp4, mxfp4 or nf4.")],
    out: Annotated[str, Option(metavar="DIR", help="The folder to write.")],
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the checkpoint that is there.")] = False,
    group_size: options.GroupSize = None,
    symmetric: options.Symmetric = None,
    head: options.Head = False,
    skip: options.Skip = None,
    expand: options.Expand = False,
    device: options.Device = None,
    dtype: options.Dtype = None,
    revision: options.Revision = None,
    trust_remote_code: options.TrustRemoteCode = False,
) -> None:
    """Quantise a model and save it as a checkpoint that other tools open."""
    if format.lower() == "dense":
        raise ArgumentError("dense layers are not quantised; choose another format, such as int4")

    from gemcut.checkpoints import Checkpoint
    from gemcut.checkpoints.staging import check_destination
    from gemcut.models.experts import packed_layers

    checkpoint = Checkpoint.open(source, revision)
    if checkpoint.adapter:
        raise ArgumentError(
            f"{source} holds an adapter, which a checkpoint cannot; merge it, or name its base"
        )
    folder = check_destination(out, overwrite, [checkpoint.source.folder])
    if folder == checkpoint.source.folder.resolve():
        raise ArgumentError("--out is the model's own folder, whose weights would be lost; name another")
    model = gemcut.load(
        source,
        format.lower(),
        device=device,
        dtype=dtype,
        group_size=group_size,
        symmetric=symmetric,
        head=head,
        skip=skip or (),
        expand=expand,
        revision=revision,
        trust_remote_code=trust_remote_code,
    )
    gemcut.save(model, folder, overwrite=overwrite)
    layers = len(dict(packed_layers(model)))
    written = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
    print(f"Saved {out}: {layers} layers in {format.lower()}, {options.size(written)} of weights")
