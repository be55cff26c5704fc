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
from gemcut.models.quantizing.siblings import fused_with, peak_of

WINDOW = 512
# Each takes a weight, and the peak of the layers that share a layer scale with it.
SETTINGS: dict[str, Callable[[Tensor, float], QuantizedWeight]] = {
    "int4 symmetric, plain rounding": lambda w, _: quantizers.int4.quantize(w, None, True, clips=(1.0,)),
    "int4 symmetric": lambda w, _: quantizers.quantize(w, "int4"),
    "int4 zero points, plain rounding": lambda w, _: quantizers.int4.quantize(w, None, False, clips=(1.0,)),
    "int4 zero points": lambda w, _: quantizers.quantize(w, "int4", symmetric=False),
    "int4 zero points, groups of 32": lambda w, _: quantizers.quantize(w, "int4", 32, symmetric=False),
    "nvfp4": lambda w, peak: quantizers.quantize(w, "nvfp4", shared_peak=peak),
    "fp8": lambda w, _: quantizers.quantize(w, "fp8"),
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
    layers = {name: m for name, m in model.base_model.named_modules() if isinstance(m, torch.nn.Linear)}
    originals = {name: layer.weight.bfloat16() for name, layer in layers.items()}
    peaks = {name: max(peak_of(originals[one]) for one in fused_with(name, layers)) for name in layers}

    def log_probabilities() -> Tensor:
        return torch.cat([model(window[None]).logits[0, :-1].log_softmax(-1) for window in windows])

    def report(name: str, ours: Tensor) -> None:
        perplexity = torch.nn.functional.nll_loss(ours, windows[:, 1:].flatten()).exp()
        divergence = torch.nn.functional.kl_div(ours, exact, reduction="batchmean", log_target=True)
        print(f"{name:34}{perplexity:10.2f}{divergence:8.3f}", flush=True)

    print(f"{options.model}, {windows.numel()} tokens\n{'':34}perplexity      KL")
    report("bfloat16", exact := log_probabilities())
    for name, quantize in SETTINGS.items():
        for path, layer in layers.items():
            layer.weight.copy_(quantize(originals[path], peaks[path]).dequantize())
        report(name, log_probabilities())


if __name__ == "__main__":
    main()
