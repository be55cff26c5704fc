"""A damaged checkpoint loads, or raises a GemcutError. `GEMCUT_FUZZ_CASES=5000` looks further."""

import json
import os
import random
import shutil
import warnings

import pytest
import tiny

import gemcut

CASES = int(os.environ.get("GEMCUT_FUZZ_CASES", 80))
NUMBERS = [
    0,
    -1,
    1,
    3,
    7,
    100,
    1023,
    65537,
    10**6,
    2**31,
    2**63,
    10**30,
    -(10**30),
    0.5,
    1e308,
    float("nan"),
    float("inf"),
]
WORDS = ["", " ", "\0", "\ud800", "auto", "re:(", "re:(.*)*x", "re:(a{9999}){9999}", "-:[", "../x", "4",
         "x" * 5000, "int8", "gptq", "awq", "fp8", "modelopt", "compressed-tensors", "block", "channel",
         "mixtral", "gpt2", "AutoModel", "F32", "U8", "I64", "F8_E4M3", "BOOL",
         "mxfp4", "bitsandbytes"]  # fmt: skip
JUNK = [None, True, False, [], {}, [[]], [None], [0, 0], [128], {"": None}, {"a": {"b": 1}}]
# Keys that are read, and that the samples lack.
KEYS = ["auto_map", "text_config", "layer_types", "sliding_window", "num_labels", "id2label", "dynamic",
        "attn_implementation", "_attn_implementation", "rope_scaling", "torch_dtype", "ignore", "targets",
        "model_file_base_name", "transform_config", "sparsity_config", "quantized_layers", "pad_token_id",
        "weight_block_size", "is_encoder_decoder", "cache_implementation", "__metadata__"]  # fmt: skip


def junk(rng):
    value = rng.choice(rng.choice([NUMBERS, WORDS, JUNK]))
    return rng.choice([value] * 4 + [[value], [value, value], {rng.choice(WORDS): value}])


def places(values):
    for key in list(values) if isinstance(values, dict) else range(len(values)):
        yield values, key
        if isinstance(values[key], dict | list):
            yield from places(values[key])


def spoil_values(rng, values):
    owner, key = rng.choice(list(places(values)))
    action = rng.randrange(8)
    if action == 0:
        del owner[key]
    elif action <= 2 and isinstance(owner, dict):
        owner[rng.choice(KEYS if action == 1 else WORDS)] = junk(rng) if action == 1 else owner.pop(key)
    elif action <= 5 and type(owner[key]) in (int, str):
        owner[key] = rng.choice(NUMBERS if type(owner[key]) is int else WORDS)
    else:
        owner[key] = junk(rng)
    return f"at {key!r:.40}, leaving {owner!r:.600}"


def spoil_json(rng, folder):
    file = rng.choice([folder / "config.json"] * 3 + sorted(folder.glob("*.json")))
    with tiny.edit_json(file) as values:
        settings = values.get("quantization_config")
        return file.name, spoil_values(rng, settings if settings and rng.random() < 0.5 else values)


def spoil_bytes(rng, folder):
    file = rng.choice(sorted(folder.iterdir()))
    data = bytearray(file.read_bytes())
    place = rng.randrange(min(len(data), rng.choice([16, 4096, len(data)])))
    data[place : place + rng.choice([1, 8, len(data)])] = rng.randbytes(rng.choice([0, 1, 8]))
    file.write_bytes(data)
    return file.name, place


def spoil_header(rng, folder):
    """Mostly keeps the sizes in bytes, so that the file opens and the readers meet the change."""
    file = next(folder.glob("*.safetensors"))
    data = file.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header, body = json.loads(data[8:end]), bytearray(data[end:])
    name, other = rng.sample(sorted(header.keys() - {"__metadata__"}), 2)
    entry, action = header[name], rng.randrange(7)
    first, last = entry["data_offsets"]
    if action == 0:
        header[name], header[other] = header[other], entry
    elif action == 1:
        header[
            rng.choice([f"{other.rpartition('.')[0]}.", "", name, "model.layers.9" * rng.choice([1, 400])])
            + rng.choice(["bias", "weight", "g_idx", "9" * 5000, *WORDS])
        ] = header.pop(name)
    elif action == 2:
        entry["dtype"], size = rng.choice(
            [
                ("U8", 1),
                ("BOOL", 1),
                ("F8_E8M0", 1),
                ("BF16", 2),
                ("I32", 4),
                ("F32", 4),
                ("I64", 8),
                ("C64", 8),
            ]
        )
        entry["shape"] = [*entry["shape"][:1], (last - first) // size // max(entry["shape"][:1] or [1])]
    elif action == 3:
        entry["shape"] = rng.choice([entry["shape"][::-1], [*entry["shape"], 1], [1, *entry["shape"]]])
    elif action == 4:
        body[first:last] = rng.choice(
            [rng.randbytes(last - first), *(bytes([fill]) * (last - first) for fill in (0, 127, 255))]
        )
    elif action == 5:
        empty = {"shape": rng.choice([[0], [0, 8], [0, 2**40]]), "data_offsets": [0, 0]}
        header[name.replace(rng.choice(name.split(".")), rng.choice(["x", "1", "bias"]))] = entry | empty
    else:
        spoil_values(rng, header)
    text = json.dumps(header).encode()
    file.write_bytes(len(text).to_bytes(8, "little") + text + body)
    return name, other, action


def copy_with_an_index(sample, folder):
    shutil.copytree(
        sample, folder, ignore=shutil.ignore_patterns("expected*", "manifest*"), copy_function=shutil.copyfile
    )
    folder.chmod(0o755)
    shard = next(folder.glob("*.safetensors")).rename(folder / "part.safetensors")
    index = {"weight_map": {"model.embed_tokens.weight": shard.name}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    generation = {"do_sample": True, "top_k": 5, "temperature": 0.7, "eos_token_id": [1, 2], "max_length": 9}
    (folder / "generation_config.json").write_text(json.dumps(generation))


@pytest.mark.parametrize("spoil", [spoil_json, spoil_header, spoil_bytes])
def test_only_gemcut_errors_come_out(tmp_path, spoil):
    escaped, refused, folder = [], 0, tmp_path / "model"
    for seed in range(CASES):
        rng = random.Random(seed)
        shutil.rmtree(folder, ignore_errors=True)
        copy_with_an_index(rng.choice(tiny.all_samples()), folder)
        change = spoil(rng, folder)
        try:
            with warnings.catch_warnings(action="ignore"):
                gemcut.load(folder, device="cpu")
        except gemcut.GemcutError:
            refused += 1
        except Exception as error:
            escaped.append(f"seed {seed}: {error!r:.200} after {change!a:.900}")
    assert not escaped, "\n".join(escaped)
    assert CASES // 10 < refused < CASES  # the damage reaches the readers, and the copies are sound


@pytest.mark.parametrize("name", ["config.json", "generation_config.json", "model.safetensors.index.json"])
def test_deep_nesting_is_refused(tmp_path, name):
    copy_with_an_index(tiny.SAMPLES / tiny.AWQ, tmp_path / "model")
    with tiny.edit_json(tmp_path / "model" / name) as values:
        values["note"] = json.loads("[" * 600 + "]" * 600)
    with pytest.raises(gemcut.GemcutError, match="nested"):
        gemcut.load(tmp_path / "model", device="cpu")
