"""`gemcut explain`."""

import json
from dataclasses import replace
from typing import Annotated

from typer import Option

from gemcut.cli import options
from gemcut.errors import SlowPathError

FROM_CONFIG = "This goes by the config alone. gemcut.explain on the loaded model goes by its weights."


def explain(
    source: options.Model,
    format: options.Format = None,
    gpu: options.Gpu = None,
    rows: Annotated[int, Option(min=1, help="Tokens in one call: the batch, or the prompt.")] = 1,
    as_json: options.Json = False,
    strict: options.Strict = False,
    group_size: options.GroupSize = None,
    symmetric: options.Symmetric = None,
    head: options.Head = False,
    skip: options.Skip = None,
    activations: options.Activations = None,
    dtype: options.Dtype = None,
    revision: options.Revision = None,
    trust_remote_code: options.TrustRemoteCode = False,
) -> None:
    """Say which kernel each layer would run, and why. It needs no GPU, and fetches no weights."""
    device = options.described_device(gpu)

    from gemcut.models.explaining.explain import explain_on, refused_by_strict, slowness
    from gemcut.models.loading.load import folder_of_config
    from gemcut.models.loading.outline import outline

    model = outline(
        folder_of_config(source) or source,
        format and format.lower(),
        dtype=dtype,
        group_size=group_size,
        symmetric=symmetric,
        head=head,
        skip=skip or (),
        activations=activations and activations.lower(),
        revision=revision,
        trust_remote_code=trust_remote_code,
    )
    found = explain_on(model, rows, device)
    found = replace(found, notes=(*found.notes, FROM_CONFIG))
    print(json.dumps(found.as_dict(), indent=1) if as_json else found)
    if strict and (slow := refused_by_strict(found.layers)):
        raise SlowPathError(slowness(slow))
