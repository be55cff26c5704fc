"""Checks that an installed gemcut multiplies, quantises, generates and serves, on the GPU if there is one.

    pip install 'gemcut[serve]'
    cd /somewhere/else && python /path/to/tools/check_install.py

It makes a tiny model of its own, fetches nothing, and serves on 127.0.0.1 only. It exits with 1 on a failure.
"""

import io
import json
import re
import subprocess
import sys
import tempfile
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any
from urllib.request import ProxyHandler, Request, build_opener

import tokenizers
import torch
import transformers

import gemcut
from gemcut import cli
from gemcut.backend.torch.binding import diagnostics
from gemcut.core import cache

PROMPT, NEW_TOKENS = "Hello", 8
SERVER_SECONDS = 600  # after which it is killed


def require(is_met: bool, problem: str) -> None:
    if not is_met:
        sys.exit(f"FAILED: {problem}")


def relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    return float((actual.to(expected) - expected).norm() / expected.norm())


def check_layers(device: str) -> None:
    for format in ("int4", "int8", "fp8", "nvfp4", "mxfp4", "nf4"):
        layer = gemcut.Linear.from_float(torch.randn(256, 256, device=device), format)
        errors = []
        for rows in (1, 1, 40, 700):  # a repeated call may take a shortcut that the first one prepared
            x = torch.randn(rows, 256, device=device, dtype=torch.float16)
            errors.append(relative_error(layer(x), x.double() @ layer.dequantize().double().T))
            limit = 4e-2 if format == "fp8" and rows > 1 else 1e-3  # FP8 may quantise x too
            require(errors[-1] <= limit, f"{format} at {rows} rows has a relative error of {errors[-1]:.1e}")
        print(f"multiplied in {format}, with a relative error of at most {max(errors):.1e}")


def make_model(folder: Path) -> Any:
    """A two-layer Llama with random weights, and a tokenizer with one token for each printable letter."""
    letters = [chr(code) for code in range(32, 127)]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({one: id for id, one in enumerate(letters)}, []))
    core.decoder = tokenizers.decoders.Fuse()
    template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template)
    config = transformers.LlamaConfig(
        vocab_size=len(letters),
        hidden_size=256,
        intermediate_size=512,
        num_hidden_layers=2,
        num_attention_heads=4,
        max_position_embeddings=128,
        bos_token_id=None,
        eos_token_id=None,  # so that every answer has its full length
    )
    torch.manual_seed(5)  # gives a varied answer with no near tie that rounding could turn
    model = transformers.LlamaForCausalLM(config).half().eval()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model.float()


def run(*arguments: object) -> str:
    """Runs a command of `gemcut` in this process, which has imported torch already. Returns its stdout."""
    with redirect_stdout(printed := io.StringIO()):
        try:
            cli.main(list(map(str, arguments)))
        except SystemExit as end:
            require(not end.code, f"`gemcut {arguments[0]}` ended with status {end.code}")
    return printed.getvalue()


@torch.no_grad()
def check_quantize(original: Any, source: Path, out: Path) -> Any:
    """Returns the quantised model, as loaded from what the command saved."""
    run("quantize", source, "--format", "int4", "--out", out, "--no-eval")
    model = gemcut.load(out)
    layers = sum(isinstance(module, gemcut.Linear) for module in model.modules())
    require(layers == 7 * model.config.num_hidden_layers, f"the checkpoint has {layers} quantised layers")
    ids = torch.arange(32)[None]
    error = relative_error(model(ids.to(model.device)).logits, original(ids).logits)
    require(error < 0.3, f"the quantised model's logits have a relative error of {error:.2f}")
    print(f"quantised {layers} layers, which moved the logits by {error:.0%}")
    return model


def check_generate(model: Any, folder: Path) -> str:
    """Returns the greedy answer to the prompt."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompt = torch.tensor([tokenizer.encode(PROMPT)], device=model.device)
    tokens = model.generate(prompt, max_new_tokens=NEW_TOKENS, do_sample=False)[0, prompt.shape[1] :]
    require(len(tokens) == NEW_TOKENS, f"`generate` gave {len(tokens)} tokens, not {NEW_TOKENS}")
    answer = tokenizer.decode(tokens)
    printed = run("generate", folder, "--prompt", PROMPT, "--max-new-tokens", NEW_TOKENS)
    require(printed.strip() == answer.strip(), f"`gemcut generate` printed {printed!r}, not {answer!r}")
    print(f"generated {answer!r}")
    return answer


@contextmanager
def serving(folder: Path) -> Iterator[str]:
    """Runs `gemcut serve` on a free port, and yields its URL."""
    options = ("--host", "127.0.0.1", "--port", "0", "--cache-tokens", "256")
    command = [sys.executable, "-m", "gemcut", "serve", str(folder), *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        deadline = threading.Timer(SERVER_SECONDS, server.kill)
        deadline.start()
        try:
            assert server.stderr is not None
            log = ""
            while not (url := re.search(r"http://127\.0\.0\.1:\d+/v1", log)):
                log += (line := server.stderr.readline())
                require(bool(line), f"`gemcut serve` said:\n{log}")
            try:
                yield url[0]
            finally:
                server.terminate()
                print(server.communicate()[1], end="", file=sys.stderr)
            require(server.returncode == 0, f"`gemcut serve` ended with status {server.returncode}")
        finally:
            deadline.cancel()
            server.kill()


def check_serve(folder: Path, expected: str) -> None:
    body = {"messages": [{"role": "user", "content": PROMPT}], "max_tokens": NEW_TOKENS, "temperature": 0}
    headers, direct = {"Content-Type": "application/json"}, build_opener(ProxyHandler({}))
    with serving(folder) as url:
        request = Request(f"{url}/chat/completions", json.dumps(body).encode(), headers)
        with direct.open(request) as reply:
            answer = json.load(reply)["choices"][0]["message"]["content"]
    require(answer == expected, f"the server answered {answer!r}, not {expected!r}")
    print(f"served {answer!r}")


def main() -> None:
    require(len(sys.argv) == 1, "it takes no arguments")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    print(f"gemcut {gemcut.__version__} from {Path(gemcut.__file__).parent}")
    print(f"torch {torch.__version__} and transformers {transformers.__version__}, on {device}")
    torch.manual_seed(0)
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("error" if device == "cuda" else "ignore", gemcut.SlowPathWarning)
    check_layers(device)
    with tempfile.TemporaryDirectory() as scratch:
        source, quantized = Path(scratch, "original"), Path(scratch, "int4")
        model = check_quantize(make_model(source), source, quantized)
        check_serve(quantized, check_generate(model, quantized))
    report = diagnostics()
    if device == "cuda" or report["shipped_core"]["path"]:
        print(f"core: {gemcut.precompile(require_gpu=False)}, through {report['shim']}")
    print(f"in the cache: {[path.name for path in cache.root().glob('*')] or 'nothing'}")


if __name__ == "__main__":
    main()
