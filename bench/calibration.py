"""Calibration's time and memory, and llm-compressor's GPTQ on the same tokens.

time    calibrates random weights of a config's shapes, and gives each stage's seconds and peak GPU memory
tokens  writes the text of calibration="self" as JSON Lines of token ids
peer    quantises with llm-compressor from such a file. It runs in an environment that has that package,
        and `gemcut eval FOLDER --against MODEL` measures the result
"""

import argparse
import json
import time
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer


def timed(name: str, function):
    def wrapper(*args, **kwargs):
        if on_gpu := torch.cuda.is_available():
            torch.cuda.synchronize()
            torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        result = function(*args, **kwargs)
        if on_gpu:
            torch.cuda.synchronize()
        memory = f", peak {torch.cuda.max_memory_allocated() / 1e9:.1f} GB" if on_gpu else ""
        print(f"{name}: {time.perf_counter() - start:.1f} s{memory}", flush=True)
        return result

    return wrapper


def time_stages(options: argparse.Namespace) -> None:
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    import gemcut
    from gemcut.models.calibration import calibrate
    from gemcut.models.corpus.windows import Reader

    config = AutoConfig.from_pretrained(options.model)
    config.num_hidden_layers = options.blocks or config.num_hidden_layers
    model = gemcut.load(
        options.model, weights="random", config=config, device=options.weights_on, fast_generate=False
    )
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    print(f"{options.model}: {config.num_hidden_layers} blocks, weights on {model.device}, {options.format}")
    if options.write:
        # A config has no tokenizer, and the time does not depend on what the prompts say.
        words = Tokenizer(models.WordLevel({str(token): token for token in range(256)}, "0"))
        words.pre_tokenizer = pre_tokenizers.Whitespace()
        reader = Reader.of(config, lambda: PreTrainedTokenizerFast(tokenizer_object=words))
        timed(f"writing {options.write:,} tokens", calibrate.write)(model, reader, options.write, 0, device)

    shape, generator = (options.rows, options.length), torch.Generator().manual_seed(0)
    ids = torch.randint(config.vocab_size, shape, generator=generator)
    settings = gemcut.Calibration(ids, tokens=ids.numel())
    quantize = timed(f"gemcut.quantize on {options.rows} x {options.length} tokens", gemcut.quantize)
    quantize(model, options.format, calibration=settings)


def write_tokens(options: argparse.Namespace) -> None:
    import gemcut
    from gemcut.models.calibration import calibrate
    from gemcut.models.corpus.windows import Reader

    model = gemcut.load(options.model, device="cpu")
    reader = Reader.of(model.config, lambda: AutoTokenizer.from_pretrained(options.model))
    with torch.no_grad():
        rows = calibrate.write(model, reader, calibrate.CPU_TOKENS, 0, model.device)
    options.file.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))


def run_peer(options: argparse.Namespace) -> None:
    """int4 with zero points and activation order, in groups of the sizes that gemcut chooses."""
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import GPTQModifier

    model = AutoModelForCausalLM.from_pretrained(options.model, dtype="auto")
    rows = [json.loads(line)["input_ids"] for line in options.file.read_text().splitlines()]
    groups: dict[str, dict] = {}
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear) and name != "lm_head":
            size = next(size for size in (128, 64, 32) if layer.in_features % size == 0)
            weights = {
                "num_bits": 4,
                "type": "int",
                "symmetric": False,
                "strategy": "group",
                "group_size": size,
            }
            scheme = {"targets": [], "weights": weights | {"actorder": "weight"}}
            groups.setdefault(f"group_{size}", scheme)["targets"].append(name)
    data = Dataset.from_dict({"input_ids": rows, "attention_mask": [[1] * len(row) for row in rows]})
    recipe = GPTQModifier(config_groups=groups, ignore=["lm_head"])
    timed("llm-compressor", oneshot)(
        model=model, dataset=data, recipe=recipe, num_calibration_samples=len(rows)
    )
    model.save_pretrained(options.out, save_compressed=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(required=True)
    timing, tokens, peer = map(commands.add_parser, ("time", "tokens", "peer"))
    for command, function in ((timing, time_stages), (tokens, write_tokens), (peer, run_peer)):
        command.add_argument("model")
        command.set_defaults(run=function)
    timing.add_argument("--format", default="int4")
    timing.add_argument("--rows", type=int, default=128)
    timing.add_argument("--length", type=int, default=2048)
    timing.add_argument("--blocks", type=int, help="fewer than the config's")
    timing.add_argument("--weights-on", help="cpu, to bring the blocks to the GPU in turn")
    timing.add_argument("--write", type=int, default=0, help="first time the writing of so many tokens")
    tokens.add_argument("file", type=Path)
    peer.add_argument("file", type=Path)
    peer.add_argument("out")
    options = parser.parse_args()
    options.run(options)


if __name__ == "__main__":
    main()
