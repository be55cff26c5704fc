"""Time and GPU memory of `gemcut.load` on random int4 GPTQ checkpoints shaped like Llama 3 8B.

    python bench/load.py [--blocks 1 8 16 32] [--folder DIR]

Needs 6 GB of disk. The files have just been written, so they are usually in the page cache.
The first row also pays for imports and for CUDA's start.
"""

import argparse
import gc
import json
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

import gemcut

HIDDEN, KV, INTERMEDIATE, VOCABULARY, GROUP = 4096, 1024, 14336, 128256, 128
PROJECTIONS = {
    "self_attn.q_proj": (HIDDEN, HIDDEN),
    "self_attn.k_proj": (KV, HIDDEN),
    "self_attn.v_proj": (KV, HIDDEN),
    "self_attn.o_proj": (HIDDEN, HIDDEN),
    "mlp.gate_proj": (INTERMEDIATE, HIDDEN),
    "mlp.up_proj": (INTERMEDIATE, HIDDEN),
    "mlp.down_proj": (HIDDEN, INTERMEDIATE),
}
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "float16",
    "hidden_size": HIDDEN,
    "intermediate_size": INTERMEDIATE,
    "vocab_size": VOCABULARY,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": False},
}


def random_block() -> dict[str, Tensor]:
    def words(*shape: int) -> Tensor:
        return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)

    tensors = {f"{norm}_layernorm.weight": torch.ones(HIDDEN).half() for norm in ("input", "post_attention")}
    for name, (n, k) in PROJECTIONS.items():
        tensors[f"{name}.qweight"] = words(k // 8, n)
        tensors[f"{name}.qzeros"] = words(k // GROUP, n // 8)
        tensors[f"{name}.scales"] = (torch.rand(k // GROUP, n) * 2e-3 + 1e-3).half()
        tensors[f"{name}.g_idx"] = torch.arange(k, dtype=torch.int32) // GROUP
    return tensors


def write_shards(folder: Path, blocks: int) -> list[dict[str, str]]:
    """Three shards for the model's ends, then one per block. Returns each one's part of an index."""
    table = (torch.randn(VOCABULARY // 128, HIDDEN) * 0.02).half().repeat(128, 1)
    block = random_block()
    shards = [
        {"model.embed_tokens.weight": table},
        {"lm_head.weight": table},
        {"model.norm.weight": torch.ones(HIDDEN).half()},
        *({f"model.layers.{number}.{name}": block[name] for name in block} for number in range(blocks)),
    ]
    files = [f"shard-{number}.safetensors" for number in range(len(shards))]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda shard, file: save_file(shard, folder / file), shards, files))
    return [dict.fromkeys(shard, file) for shard, file in zip(shards, files, strict=True)]


def measure(folder: Path, shards: list[dict[str, str]], blocks: int, device: str) -> str:
    places = {name: file for shard in shards[: 3 + blocks] for name, file in shard.items()}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    (folder / "config.json").write_text(json.dumps({**CONFIG, "num_hidden_layers": blocks}))
    stored = sum((folder / file).stat().st_size for file in set(places.values()))

    gc.collect()
    start = time.perf_counter()
    if device == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    model = gemcut.load(folder, device=device)
    if device == "cuda":
        torch.cuda.synchronize()
    row = f"{blocks:6} {stored / 1e9:8.2f} {time.perf_counter() - start:8.2f}"

    assert sum(isinstance(layer, gemcut.Linear) for layer in model.modules()) == len(PROJECTIONS) * blocks
    if device == "cuda":
        final, peak = torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()
        reserved = torch.cuda.max_memory_reserved()
        row += f" {final / 1e9:9.2f} {peak / 1e9:8.2f} {peak / final:11.3f} {reserved / 1e9:12.2f}"
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--blocks", type=int, nargs="+", default=[1, 8, 16, 32], help="the model has 32")
    parser.add_argument("--folder", help="where to write the checkpoint; by default the temporary folder")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no GPU; --device cpu measures the time alone")

    torch.manual_seed(0)
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        shards = write_shards(Path(folder), max(options.blocks))
        memory = "  final GB  peak GB  peak/final  reserved GB" if options.device == "cuda" else ""
        print(f"blocks  disk GB  seconds{memory}")
        for blocks in options.blocks:
            print(measure(Path(folder), shards, blocks, options.device), flush=True)
    print(
        torch.cuda.get_device_name() if options.device == "cuda" else "CPU", "with torch", torch.__version__
    )


if __name__ == "__main__":
    main()
