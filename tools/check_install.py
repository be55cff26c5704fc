"""Runs an installed gemcut as a user would, on the GPU if there is one, and says what it used.

cd /somewhere/else && python /path/to/tools/check_install.py CHECKPOINT_FOLDER
"""

import sys
import warnings
from pathlib import Path

import torch

import gemcut
from gemcut.backend.torch.binding import diagnostics
from gemcut.core import cache


def check_layers(device: str) -> None:
    for format in ("int4", "fp8", "nvfp4"):
        layer = gemcut.Linear.from_float(torch.randn(256, 256, device=device), format)
        for rows in (1, 1, 40, 700):
            x = torch.randn(rows, 256, device=device, dtype=torch.float16)
            expected = x.double() @ layer.dequantize().double().T
            error = float((layer(x) - expected).norm() / expected.norm())
            print(f"{format:6}{rows:4} rows: relative error {error:.1e}")
            if not error <= (4e-2 if format == "fp8" and rows > 1 else 1e-3):  # FP8 may quantise x too
                sys.exit("that is too much")


def main(checkpoint: str) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    print(f"gemcut from {Path(gemcut.__file__).parent}, torch {torch.__version__}, on {device}")
    torch.manual_seed(0)
    warnings.simplefilter("error" if device == "cuda" else "default", gemcut.SlowPathWarning)
    check_layers(device)
    model = gemcut.load(checkpoint, dtype=torch.float16)
    prompt = torch.tensor([[1, 2, 3]], device=device)
    tokens = model.generate(prompt, max_new_tokens=8, eos_token_id=None, use_cache=True)
    print(f"generated {tokens.shape[1] - 3} tokens")
    report = diagnostics()
    if device == "cuda" or report["shipped_core"]["path"]:
        print(f"core: {gemcut.precompile(require_gpu=False)}, through {report['shim']}")
    print(f"in the cache: {[path.name for path in cache.root().glob('*')] or 'nothing'}")


if __name__ == "__main__":
    main(*sys.argv[1:])
