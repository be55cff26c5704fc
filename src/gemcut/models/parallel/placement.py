"""Which device holds each tensor of a model. accelerate shares the layers out, and moves the activations."""

from collections.abc import Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from gemcut.backend.torch.experts import Experts
from gemcut.backend.torch.linear import Linear
from gemcut.errors import ArgumentError
from gemcut.formats import FORMATS
from gemcut.models import compat

DeviceLike = torch.device | str | int
DeviceMap = Mapping[str, DeviceLike] | DeviceLike
Budgets = Mapping[int | str, int | str]

STRATEGIES = ("auto", "balanced", "balanced_low_0", "sequential")


def choose_device(device: DeviceLike | None) -> torch.device:
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        chosen = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except (RuntimeError, TypeError):
        chosen = None
    if chosen is None or chosen.type not in ("cpu", "cuda"):
        raise ArgumentError(f'the device must be "cpu", "cuda" or "cuda:N", not {device!r:.80}')
    if chosen.type == "cpu":
        return torch.device("cpu")
    if (chosen.index or 0) >= torch.cuda.device_count():
        raise ArgumentError(
            f'there is no device {chosen}: torch sees {torch.cuda.device_count()} CUDA GPUs; use "cpu", '
            "or check the driver and that torch is a CUDA build"
        )
    return torch.device("cuda", torch.cuda.current_device() if chosen.index is None else chosen.index)


def parse_device_map(
    device_map: DeviceMap | None, max_memory: Budgets | None
) -> dict[str, torch.device] | str:
    """Devices by name, or a strategy. It refuses what no model could take, before any work."""
    if isinstance(device_map, str) and device_map in STRATEGIES:
        _require_accelerate()
        return device_map
    if max_memory is not None:
        raise ArgumentError('max_memory guides an automatic device_map; pass device_map="auto" too')
    if isinstance(device_map, str) and not device_map.startswith(("cpu", "cuda")):
        raise ArgumentError(
            f"device_map must be one of {', '.join(STRATEGIES)}, a device, or a dict of module names to "
            f"devices, not {device_map!r:.80}"
        )
    if not isinstance(device_map, Mapping):
        return {"": choose_device(device_map)}
    if "disk" in device_map.values():
        raise ArgumentError('gemcut does not offload layers to "disk"; place them on "cpu"')
    devices = {name: choose_device(device) for name, device in device_map.items()}
    if len(set(devices.values())) > 1:
        _require_accelerate()
    return devices


def share_out(
    outline: Any, formats: dict[str, str], strategy: str, max_memory: Budgets | None
) -> dict[str, torch.device]:
    """Assigns whole blocks to devices, by their packed sizes.

    `formats` gives the format of each weight that will be packed. `outline` is a model on the meta device;
    its weights are replaced, so it cannot be used afterwards.
    """
    from accelerate.utils import get_balanced_memory, infer_auto_device_map

    counts = {name: outline.get_parameter(name).numel() for name in formats}  # a module may have two names
    for name, format in formats.items():
        owner, _, part = name.rpartition(".")
        bits = FORMATS[format].most_bits if format in FORMATS else 16  # a format without kernels is expanded
        size = int(counts[name] * bits / 8)
        packed = nn.Parameter(torch.empty(size, dtype=torch.uint8, device="meta"), requires_grad=False)
        setattr(outline.get_submodule(owner), part, packed)
    blocks = sorted(compat.block_classes(outline))
    try:
        budgets: Any = None if max_memory is None else dict(max_memory)
        if strategy != "sequential":
            budgets = get_balanced_memory(outline, budgets, blocks, low_zero=strategy == "balanced_low_0")
        found = infer_auto_device_map(outline, budgets, blocks)
    except (TypeError, ValueError, LookupError) as error:
        raise ArgumentError(
            f'max_memory should look like {{0: "20GiB", "cpu": "60GiB"}}, not {max_memory!r:.80} ({error})'
        ) from error
    if "disk" in found.values():
        room = "max_memory" if max_memory else "the free memory"
        size = sum(parameter.nbytes for parameter in outline.parameters())
        raise ArgumentError(
            f"the model's {size / 1e9:.3g} GB do not fit in {room}, "
            "and gemcut does not offload to disk; allow it more memory, or use a smaller format"
        )
    return {name: choose_device(device) for name, device in found.items()}


@dataclass(frozen=True)
class Placement:
    devices: dict[str, torch.device]  # by the name of a module or a tensor; the most specific counts

    @classmethod
    def checked(cls, model: nn.Module, devices: dict[str, torch.device]) -> "Placement":
        """Every parameter needs a device. A tied one that has none goes with its partner."""
        parameters = dict(model.named_parameters(remove_duplicate=False))
        known = {
            *parameters,
            *dict(model.named_buffers()),
            *dict(model.named_modules(remove_duplicate=False)),
        }
        if unknown := [name for name in devices if name not in known]:
            raise ArgumentError(
                f"device_map has {unknown[0]!r:.80}, which is no part of {type(model).__name__}; its names "
                f"are like {next(iter(parameters)).rpartition('.')[0]!r}"
            )
        placed = {id(tensor): found for name, tensor in parameters.items() if (found := _find(devices, name))}
        devices = dict(devices)
        for name, tensor in parameters.items():
            if id(tensor) not in placed:
                raise ArgumentError(f'device_map gives {name} no device; add it, or "" for all the rest')
            if not _find(devices, name):
                devices[name.rpartition(".")[0]] = placed[id(tensor)]
        return cls(devices)

    def of(self, name: str) -> torch.device:
        return _find(self.devices, name) or next(iter(self.devices.values()))

    def tied_copies(self, values: Tensor, blank: Tensor, names: list[str]) -> dict[str, Tensor]:
        """A tensor for each of the tied names that `blank` has. Names on one device share one tensor."""
        copies = {device: values.to(device) for device in set(map(self.of, names))}
        if isinstance(blank, nn.Parameter):
            copies = {at: nn.Parameter(copy.contiguous(), blank.requires_grad) for at, copy in copies.items()}
        return {name: copies[self.of(name)] for name in names}

    def spill(self) -> str | None:
        """The warning for an automatic device_map that put layers on the CPU; else None."""
        on_cpu = [name or "the model" for name, device in self.devices.items() if device.type == "cpu"]
        if not on_cpu or not torch.cuda.is_available():
            return None
        more = " and more" if on_cpu[1:] else ""
        return f"the GPUs have no room for {on_cpu[0]}{more}, which will run on the CPU, slowly"

    def finish(self, model: Any) -> None:
        """Moves the tensors that were computed and not read, such as RoPE's, to their devices."""
        if len(set(self.devices.values())) == 1:
            model.to(self.of(""))
            return
        for prefix, module in model.named_modules():
            if not isinstance(module, Linear | Experts):
                for name, tensor in chain(
                    module.named_parameters(prefix, False), module.named_buffers(prefix, False)
                ):
                    tensor.data = tensor.data.to(self.of(name))

    def connect(self, model: Any) -> None:
        """Adds accelerate's hooks, which move activations between devices.

        Layers on the CPU compute there.
        """
        if len({tensor.device for tensor in _tensors(model)}) == 1:
            return
        from accelerate.hooks import AlignDevicesHook, add_hook_to_module

        def hook(module: nn.Module, device: torch.device | None, comes_back: bool) -> None:
            skipped = compat.unmoved_arguments(model)
            add_hook_to_module(module, AlignDevicesHook(device, io_same_device=comes_back, skip_keys=skipped))

        def visit(module: nn.Module, in_block: bool) -> None:
            devices = list(dict.fromkeys(tensor.device for tensor in _tensors(module)))
            if len(devices) == 1 and type(module).forward is not nn.Module.forward:
                hook(module, devices[0], comes_back=in_block)  # a block adds up what its parts return
                return
            is_block = type(module).__name__ in compat.block_classes(model)
            for child in module.children():
                visit(child, in_block or is_block)
            if is_block and devices:
                hook(module, devices[0], comes_back=False)

        visit(model, in_block=False)
        hook(model, None, comes_back=True)
        # As torch.device: PEFT takes the string "cpu" to mean offloaded, and would place the model again.
        model.hf_device_map = dict(self.devices)


def _find(devices: dict[str, torch.device], name: str) -> torch.device | None:
    while name and name not in devices:
        name = name.rpartition(".")[0]
    return devices.get(name)


def _tensors(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(), *module.buffers()]


def _require_accelerate() -> None:
    if find_spec("accelerate") is None:
        raise ArgumentError("this device_map needs accelerate; run `pip install 'gemcut[accelerate]'`")
