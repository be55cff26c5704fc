"""What each process of test_sharding.py runs: `ranks.py CASES.json DEVICE [RANKS, without torchrun]`."""

import json
import sys
import traceback
import warnings
from functools import partial
from pathlib import Path

import pytest
import tiny
import torch
import torch.distributed as dist

import gemcut
import gemcut.models.loading.load
from gemcut.checkpoints import StoredTensor

read_bytes = 0
plain_read = StoredTensor.read


def counting_read(self, *args, **kwargs):
    global read_bytes
    values = plain_read(self, *args, **kwargs)
    read_bytes += values.numel() * self.dtype.itemsize * ("layers." in self.name)
    return values


def load(options, **more):
    global read_bytes
    read_bytes = 0
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", gemcut.SlowPathWarning)
        model = gemcut.load(**options, **more, fast_generate=False)
    return model, read_bytes, [str(warning.message) for warning in caught]


def forward_and_back(model):
    inputs = model.get_input_embeddings()(tiny.IDS.to(model.device)).detach().requires_grad_()
    logits = model(inputs_embeds=inputs).logits.float()
    logits.square().sum(-1).mean().backward()
    gains = [tensor.grad for name, tensor in model.named_parameters() if "norm" in name]
    return logits.detach(), inputs.grad.float(), torch.cat(gains).float()


def same_values(model, whole):
    """Whether each packed layer is, bit for bit, a run of the whole layer's outputs or inputs."""
    for name, layer in tiny.packed(model).items():
        part, full = layer.dequantize(), whole.get_submodule(name).dequantize()
        ends = [size if size == held else (dist.get_rank() + 1) * size // dist.get_world_size()
                for size, held in zip(full.shape, part.shape, strict=True)]  # fmt: skip
        if ".experts." in name and not layer._forward_hooks:  # a stack is cut between its groups of scales
            ends = [size if size == held or dist.get_rank() else held
                    for size, held in zip(full.shape, part.shape, strict=True)]  # fmt: skip
        if not torch.equal(part, full[ends[0] - part.shape[0] : ends[0], ends[1] - part.shape[1] : ends[1]]):
            return False
    return True


def compare(options, device):
    model, read, warned = load(options, tp_plan="auto", device=device)
    whole, all_bytes, _ = load(options, device=model.device)
    errors = map(tiny.distance, forward_and_back(model), forward_and_back(whole))
    held, total = (sum(layer.packed.nbytes for layer in tiny.packed(one).values()) for one in (model, whole))
    return dict(zip(("logits", "input gradient", "norm gradients"), errors, strict=True)) | {
        "same values": same_values(model, whole),
        "read": read / all_bytes if all_bytes else None,
        "held": held / total if total else None,
        "warned": warned,
    }


def behave(options, device):
    model = gemcut.load(**options, tp_plan="auto", device=device)
    whole, ids = gemcut.load(**options, device=model.device), tiny.IDS.to(model.device)
    torch.manual_seed(dist.get_rank())
    found = {"sampled": model.generate(ids, do_sample=True, min_new_tokens=8, max_new_tokens=8).tolist()}
    settings = {
        "do_sample": False,
        "max_new_tokens": 4,
        "return_dict_in_generate": True,
        "output_logits": True,
    }
    result = model.generate(ids, **settings)
    expected = tiny.output(whole, result.sequences[:, :-1])[:, -len(result.logits) :]
    found["decoded"] = tiny.distance(torch.stack(result.logits, 1).cpu(), expected)
    for save in (model.save_pretrained, partial(gemcut.save, model)):
        with pytest.raises(gemcut.GemcutError, match="only its part"):
            save(Path(options["source"]) / "saved")
    layer = model.model.layers[0].mlp.down_proj
    model.model.layers[0].mlp.down_proj = torch.nn.Sequential(layer)
    with pytest.raises(gemcut.GemcutError, match="adapter"):
        model(ids)
    return found


def main():
    file, device, results = Path(sys.argv[1]), sys.argv[2], {}
    StoredTensor.read = counting_read
    for name, options in json.loads(file.read_text()).items():
        try:
            results[name] = (behave if name == "behaviour" else compare)(options, device)
        except BaseException:
            results[name] = {"failed": traceback.format_exc()}
    file.with_name(f"rank-{dist.get_rank()}.json").write_text(json.dumps(results))


def forked(rank, count):
    dist.init_process_group("gloo", f"file://{sys.argv[1]}.store", rank=rank, world_size=count)
    main()
    dist.destroy_process_group()


if __name__ == "__main__":
    if sys.argv[3:]:  # a caller's own process group, whose ranks share the seconds that imports take
        tiny.model()
        count = int(sys.argv[3])
        torch.multiprocessing.start_processes(forked, (count,), count, start_method="fork")
    else:
        main()
