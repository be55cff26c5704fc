"""`gemcut quantize`."""

import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

import gemcut
from gemcut.cli import accuracy, options
from gemcut.errors import ArgumentError

if TYPE_CHECKING:
    from gemcut.checkpoints import Checkpoint


def quantize(
    source: options.Model,
    format: Annotated[str, Option(help="int4, int8, fp8, nvfp4, mxfp4 or nf4.")],
    out: Annotated[str, Option(metavar="DIR", help="The folder to write.")],
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the checkpoint that is there.")] = False,
    calibrate: options.Calibrate = None,
    calibrate_tokens: options.CalibrateTokens = None,
    seed: options.CalibrateSeed = None,
    measure: Annotated[
        bool, Option("--eval/--no-eval", help="Then compare it with the original, and say so in its card.")
    ] = True,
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
        calibration=options.calibration(calibrate, calibrate_tokens, seed, device),
        expand=expand,
        revision=revision,
        trust_remote_code=trust_remote_code,
    )
    gemcut.save(model, folder, overwrite=overwrite)
    layers = len(dict(packed_layers(model)))
    written = options.size(sum(file.stat().st_size for file in folder.glob("*.safetensors")))
    print(f"Saved {out}: {layers} layers in {format.lower()}, {written} of weights on disk", flush=True)
    if not measure:
        return

    try:  # the checkpoint is complete, and nothing here may cost the user that
        _measure(
            model,
            checkpoint,
            folder,
            source,
            revision=revision,
            expand=expand,
            trust_remote_code=trust_remote_code,
        )
    except Exception as error:  # such as a GPU out of memory, or a model whose forward needs more than text
        cause = str(error) if isinstance(error, gemcut.GemcutError) else f"{error!r:.200}"
        warnings.warn(f"the accuracy was not measured: {cause}", stacklevel=1)


def _measure(model: Any, checkpoint: "Checkpoint", folder: Path, source: str, **loading: Any) -> None:
    from gemcut.cli.tokenizing import reader_for
    from gemcut.models.evaluation import original as originals
    from gemcut.models.evaluation import texts
    from gemcut.models.evaluation.scores import score
    from gemcut.models.saving.card import add_accuracy

    originals.require_language_model(model)
    if checkpoint.reader:
        raise ArgumentError(f"{source} was quantised already; run `gemcut eval` with --against the original")
    if not originals.fits_in_memory(checkpoint):
        raise ArgumentError(
            "the original is too large for this machine's memory; run `gemcut eval` on another"
        )
    reader = reader_for(checkpoint, None, loading["trust_remote_code"])
    windows = texts.in_windows(texts.built_in(), reader, texts.TOKENS)
    total, parts = score(model, originals.load_original(source, model, **loading), windows)
    method = f"Against the original, on {total.tokens:,} tokens of {texts.BUILT_IN}"
    print(f"{method}\n{accuracy.table(total, parts)}")
    length = len(windows["prose"][0])
    add_accuracy(folder, f"{method}, in windows of {length}. KL is in nats a token.", accuracy.figures(total))
