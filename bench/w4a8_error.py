"""What `activations="fp8"` costs a real model, by the reference for W4A8. It needs no GPU.

The text is Python's own language reference, which comes with the interpreter.

    python bench/w4a8_error.py [MODEL]
"""

import argparse
from functools import partial
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import kl_div, linear, nll_loss
from transformers import AutoTokenizer

import gemcut
from gemcut.backend.torch.ops import w4a8
from gemcut.routing.devices import named_gpu
from gemcut.routing.methods import FOUR_BIT, W4A8


def multiply_in_fp8(weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    return linear(w4a8.rounded_inputs(x), weight, bias)


def take_the_reference(model: Any, rows: int) -> None:
    """In each layer that would take the kernel on an H200."""
    for layer in (module for module in model.modules() if isinstance(module, gemcut.Linear)):
        if layer.matmul.route(rows, torch.bfloat16, named_gpu("h200")).method is W4A8:
            layer.forward = partial(multiply_in_fp8, w4a8.rounded_weight(layer.packed), layer.bias)


@torch.no_grad()
def log_probabilities(model: Any, windows: Tensor) -> Tensor:
    return torch.cat([model(window[None]).logits[0, :-1].log_softmax(-1) for window in windows])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--formats", default=",".join(FOUR_BIT))
    parser.add_argument("--windows", type=int, default=4)
    parser.add_argument("--length", type=int, default=512)
    arguments = parser.parse_args()
    ids = AutoTokenizer.from_pretrained(arguments.model)(topics["compound"], verbose=False)["input_ids"]
    if len(ids) < arguments.windows * arguments.length:
        parser.error(f"the text has only {len(ids)} tokens")
    windows = torch.tensor(ids[: arguments.windows * arguments.length]).view(arguments.windows, -1)
    load = partial(gemcut.load, arguments.model, device="cpu", dtype=torch.float32)
    original = log_probabilities(load(), windows)

    def report(name: str, found: Tensor) -> None:
        divergence = kl_div(found, original, reduction="batchmean", log_target=True)
        print(
            f"{name:12} KL {divergence:.4f}, perplexity {nll_loss(found, windows[:, 1:].flatten()).exp():.2f}"
        )

    report("unquantised", original)
    for format in arguments.formats.split(","):
        report(f"{format} A16", log_probabilities(load(format), windows))
        take_the_reference(model := load(format, activations="fp8"), arguments.length)
        report(f"{format} A8", log_probabilities(model, windows))


if __name__ == "__main__":
    main()
