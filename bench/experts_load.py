"""Times the loading of a mixture with more and more experts, and measures its peak memory on a GPU.

The checkpoints are made here from a config, in int4 with random weights.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoConfig

import gemcut


def measure(config: object, device: str) -> dict[str, float]:
    on_gpu = device != "cpu"
    with tempfile.TemporaryDirectory() as scratch:
        config.save_pretrained(scratch)
        start = time.perf_counter()
        model = gemcut.load(scratch, "int4", weights="random", device=device)
        found = {"random_s": time.perf_counter() - start}
        gemcut.save(model, folder := Path(scratch, "saved"))
        del model
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        model = gemcut.load(folder, device=device)
        if on_gpu:
            torch.cuda.synchronize()
        found |= {"load_s": time.perf_counter() - start, "gb": gemcut.explain(model).weight_bytes / 1e9}
    return found | ({"peak_gb": torch.cuda.max_memory_allocated() / 1e9} if on_gpu else {})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", help="a folder or a model id, of a mixture whose config has `num_experts`")
    parser.add_argument("--experts", type=int, nargs="+", default=[32, 64, 128])
    parser.add_argument("--layers", type=int)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    for count in args.experts:
        config = AutoConfig.from_pretrained(args.config)
        config.num_experts, config.num_hidden_layers = count, args.layers or config.num_hidden_layers
        found = measure(config, args.device)
        print(json.dumps({"experts": count} | {name: round(value, 2) for name, value in found.items()}))


if __name__ == "__main__":
    main()
