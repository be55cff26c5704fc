"""`gemcut eval`."""

import json
import warnings
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import gemcut
from gemcut.cli import accuracy, options, plots
from gemcut.errors import ArgumentError


def evaluate(
    source: options.Model,
    against: Annotated[
        str | None, Option(metavar="ORIGINAL", help="The unquantised model, for KL and agreement.")
    ] = None,
    format: Annotated[str | None, Option(help="Quantise MODEL to this, and compare it with itself.")] = None,
    text: Annotated[
        str | None,
        Option(metavar="FILE", help="A text or JSON Lines file.", show_default="prose and code from Python"),
    ] = None,
    tokens: Annotated[int, Option(min=64, max=1 << 24, help="The most tokens to measure on.")] = 8192,
    layers: Annotated[int, Option(min=0, metavar="N", help="List the N layers that lose most.")] = 0,
    plot: Annotated[Path | None, Option(help="Draw every layer's loss to this PNG, SVG or PDF file.")] = None,
    as_json: options.Json = False,
    calibrate: options.Calibrate = None,
    calibrate_tokens: options.CalibrateTokens = None,
    seed: options.CalibrateSeed = None,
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
    """Measure a model's perplexity, and what quantising has cost it."""
    compares_with_itself = against is None and bool(format or head)
    if (layers or plot) and against is None and not compares_with_itself:
        raise ArgumentError("a layer's loss is measured against the original; give --against or --format")
    if plot:
        options.check_plot(plot)

    from gemcut.checkpoints import Checkpoint
    from gemcut.cli.tokenizing import reader_for
    from gemcut.models.corpus.files import read_file
    from gemcut.models.evaluation import original as originals
    from gemcut.models.evaluation import texts
    from gemcut.models.evaluation.layers import losses
    from gemcut.models.evaluation.scores import score

    kinds = texts.built_in() if text is None else {"text": read_file(text)}
    calibration = options.calibration(calibrate, calibrate_tokens, seed, device)
    if (
        text is not None
        and calibrate not in (None, "self")
        and Path(text).resolve() == Path(calibrate).resolve()
    ):
        warnings.warn(
            "--text is the calibration data, which flatters the model; give other text", stacklevel=1
        )
    checkpoint = Checkpoint.open(source, revision)
    if compares_with_itself and format and checkpoint.reader:
        raise ArgumentError(f"{source} is quantised already; leave out --format, and give --against")
    other = None if against is None else Checkpoint.open(against)
    windows = texts.in_windows(kinds, reader_for(checkpoint, other, trust_remote_code), tokens)

    shared: dict[str, Any] = {"expand": expand, "trust_remote_code": trust_remote_code}
    model = gemcut.load(
        source,
        format and format.lower(),
        device=device,
        dtype=dtype,
        group_size=group_size,
        symmetric=symmetric,
        head=head,
        skip=skip or (),
        calibration=calibration,
        fast_generate=False,
        revision=revision,
        **shared,
    ).eval()
    originals.require_language_model(model)
    original = None
    if against is not None:
        original = originals.load_original(against, model, **shared)
    elif compares_with_itself:
        original = originals.load_original(source, model, revision=revision, **shared)
    total, parts = score(model, original, windows)
    by_layer = losses(model, original, windows) if layers or plot else []

    worst = sorted(by_layer, key=lambda layer: -layer.kl)[:layers]
    described = texts.BUILT_IN if text is None else text
    if as_json:
        names = {"model": source, "original": source if compares_with_itself else against, "text": described}
        details = {
            "parts": {kind: asdict(one) for kind, one in parts.items()},
            "layers": [*map(asdict, worst)],
        }
        print(json.dumps(names | {"formats": options.formats_of(model)} | asdict(total) | details, indent=2))
    else:
        print(f"{source} ({options.formats_of(model)}), on {total.tokens:,} tokens of {described}")
        print(accuracy.table(total, parts))
        if original is None:
            print("\n--against ORIGINAL adds the KL divergence and the top-token agreement.")
        if worst:
            print(f"\n{accuracy.layer_table(worst, by_layer)}")
    if plot:
        plots.draw_layers(by_layer, f"{source} ({options.formats_of(model)}): KL {total.kl:.3g}", plot)
