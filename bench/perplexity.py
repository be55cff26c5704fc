"""What quantising costs a model: perplexity, and KL divergence from the unquantised model.

The text is the Python language reference that ships with Python, unless --text names a file. Weights
are quantised from bfloat16 and the model then runs in float32, so only the weights differ.
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from gemcut import quantizers
from gemcut.formats import QuantizedWeight

WINDOW = 512
SETTINGS: dict[str, Callable[[Tensor], QuantizedWeight]] = {
    "int4 symmetric, plain rounding": lambda w: quantizers.int4.quantize(w, None, True, clips=(1.0,)),
    "int4 symmetric": lambda w: quantizers.quantize(w, "int4"),
    "int4 zero points, plain rounding": lambda w: quantizers.int4.quantize(w, None, False, clips=(1.0,)),
    "int4 zero points": lambda w: quantizers.quantize(w, "int4", symmetric=False),
    "int4 zero points, groups of 32": lambda w: quantizers.quantize(w, "int4", 32, symmetric=False),
    "nvfp4": lambda w: quantizers.quantize(w, "nvfp4"),
    "fp8": lambda w: quantizers.quantize(w, "fp8"),
}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path)
    parser.add_argument("--windows", type=int, default=16, help=f"of {WINDOW} tokens, spread over the text")
    options = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    text = options.text.read_text() if options.text else "\n".join(topics.values())
    ids = AutoTokenizer.from_pretrained(options.model)(text, return_tensors="pt", verbose=False).input_ids
    windows = ids[0].unfold(0, WINDOW, WINDOW).to(device)
    windows = windows[:: max(1, len(windows) // options.windows)][: options.windows]
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).to(device)
    layers = [layer for layer in model.base_model.modules() if isinstance(layer, torch.nn.Linear)]
    originals = [layer.weight.bfloat16() for layer in layers]

    def log_probabilities() -> Tensor:
        return torch.cat([model(window[None]).logits[0, :-1].log_softmax(-1) for window in windows])

    def report(name: str, ours: Tensor) -> None:
        perplexity = torch.nn.functional.nll_loss(ours, windows[:, 1:].flatten()).exp()
        divergence = torch.nn.functional.kl_div(ours, exact, reduction="batchmean", log_target=True)
        print(f"{name:34}{perplexity:10.2f}{divergence:8.3f}", flush=True)

    print(f"{options.model}, {windows.numel()} tokens\n{'':34}perplexity      KL")
    report("bfloat16", exact := log_probabilities())
    for name, quantize in SETTINGS.items():
        for layer, original in zip(layers, originals, strict=True):
            layer.weight.copy_(quantize(original).dequantize())
        report(name, log_probabilities())


if __name__ == "__main__":
    main()
