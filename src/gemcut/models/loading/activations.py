"""AWQ's activation scales. Where an MLP has no gate to fold them into, they divide its activation."""

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from gemcut.checkpoints import Stored, StoredTensor
from gemcut.models.loading.naming import Naming
from gemcut.models.quantizing.selection import is_linear

_SCALES = (".act.scales", ".gelu_impl.scales")


class ScaledActivation(nn.Module):
    """The next layer's weights were multiplied by `scales` before they were quantised."""

    scales: Tensor

    def __init__(self, act: nn.Module, scales: Tensor) -> None:
        super().__init__()
        self.act = act
        self.register_buffer("scales", scales)

    def forward(self, x: Tensor) -> Tensor:
        return (self.act(x) / self.scales).to(x.dtype)


def scale_activations(model: PreTrainedModel, contents: dict[str, Stored]) -> None:
    """Wraps each activation that has stored scales, so that those have a place in the model."""
    if not (keys := [key for key in contents if key.endswith(_SCALES)]):
        return
    naming = Naming(model)
    places = {f"{name}.scales": module for name, module in model.named_modules(remove_duplicate=False)}
    for key in keys:
        place, stored = naming.renamed(key, places), contents[key]
        if place not in places or places[place].state_dict() or not isinstance(stored, StoredTensor):
            continue
        siblings = model.get_submodule(place.rsplit(".", 2)[0]).children()
        width = max((max(layer.weight.shape) for layer in siblings if is_linear(layer)), default=0)
        scales = torch.empty(width, dtype=torch.float32, device="meta")
        model.set_submodule(place.removesuffix(".scales"), ScaledActivation(places[place], scales).eval())
