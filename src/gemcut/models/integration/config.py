"""`gemcut.Config`, and the quantiser that transformers runs for it. Importing this registers both."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from safetensors import safe_open
from torch import Tensor, nn
from transformers import GenerationMixin
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from gemcut.errors import ArgumentError, CheckpointError, GemcutError
from gemcut.formats import kind_of
from gemcut.models.generation.switch import set_fast_generate
from gemcut.models.parallel.placement import Placement, choose_device
from gemcut.models.quantizing.quantize import convert, install
from gemcut.models.quantizing.request import Request
from gemcut.models.quantizing.siblings import fused_with
from gemcut.models.quantizing.swap import Recipe
from gemcut.routing.policy import Policy

METHOD = "gemcut"
_QUANTISED_TENSORS = (".qweight", ".weight_packed", ".weight_scale", ".weight_scale_inv")


@register_quantization_config(METHOD)
class Config(QuantizationConfigMixin):
    """`from_pretrained(name, quantization_config=Config("int4"))` quantises each layer as it is read.

    The arguments are those of `gemcut.load`, and so is the model that results.
    """

    def __init__(
        self,
        format: str,
        *,
        group_size: int | None = None,
        symmetric: bool | None = None,
        head: bool | str = False,
        skip: Iterable[str] | str = (),
    ) -> None:
        kind_of(format)
        request = Request.make(format, group_size, symmetric, head, skip)
        self.quant_method, self.format, self.group_size = METHOD, format, group_size
        self.symmetric, self.head, self.skip = symmetric, head, list(request.skip)

    def __eq__(self, other: object) -> bool:  # the base class compares only `quant_method`
        return isinstance(other, Config) and vars(self) == vars(other)

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        return super().from_dict(options_of(config_dict), *args, **kwargs)


def options_of(config: Any) -> dict[str, Any]:
    """A `Config`, or its dict, as keyword arguments of `load`."""
    return {name: value for name, value in dict(config).items() if name != "quant_method"}


@register_quantizer(METHOD)
class _Quantizer(HfQuantizer):
    """Keeps the packed layers aside until loading is over, since transformers resets unsaved buffers then.

    Meanwhile each plain layer holds a placeholder of its weight's shape, which takes no memory.
    """

    is_trainable = True

    def __init__(self, quantization_config: Config, **options: Any) -> None:
        super().__init__(quantization_config, **options)
        if self.pre_quantized:
            raise CheckpointError(
                'the config says quant_method "gemcut", which no checkpoint is stored in; remove its '
                "quantization_config, and pass gemcut.Config to from_pretrained instead"
            )
        self.request, self.policy = Request.make(**options_of(quantization_config)), Policy.make()
        self.streamed: dict[str, Recipe] = {}  # the modules to quantise as their weights arrive
        self.packed: dict[str, nn.Module] = {}
        self.fault: GemcutError | None = None

    def is_serializable(self) -> bool:
        return True

    def validate_environment(self, device_map: Any = None, **others: Any) -> None:
        places = set(map(str, device_map.values())) if isinstance(device_map, dict) else set()
        if "disk" in places or ("cpu" in places and len(places) > 1):
            raise ArgumentError(
                "transformers cannot offload quantised layers to the CPU or the disk; give the GPUs room, or "
                "call gemcut.load with this device_map, which can keep layers on the CPU"
            )

    def preprocess_model(
        self, model: Any, checkpoint_files: Iterable[str] | None = None, **others: Any
    ) -> None:
        # transformers passes over a quant_method that it does not know, and would read codes as values.
        for file in (file for file in checkpoint_files or () if str(file).endswith(".safetensors")):
            names = safe_open(file, "pt").keys()
            if any(name.endswith(_QUANTISED_TENSORS) for name in names):
                raise ArgumentError(
                    f"{file} is already quantised; leave out gemcut.Config, and open it with gemcut.load or "
                    "after gemcut.patch_transformers()"
                )
        if getattr(model.config, "distributed_config", None) is not None:
            raise ArgumentError('gemcut.Config cannot shard a model; call gemcut.load with tp_plan="auto"')
        # transformers ties weights after it has read them, so those must still be plain by then.
        ties = model.all_tied_weights_keys
        tied = {name.rpartition(".")[0] for name in (*ties, *ties.values())}
        self.streamed = {
            name: how for name, how in self.request.select(model).recipes.items() if name not in tied
        }
        self.dtype = model.dtype

    def param_needs_quantization(self, model: Any, param_name: str, **others: Any) -> bool:
        owner, _, part = param_name.rpartition(".")
        return owner in self.streamed and part != "bias"

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        if self.param_needs_quantization(model, param_name):
            return kind_of(self.streamed[param_name.rpartition(".")[0]].format).most_bits / 8
        return param.element_size()

    def get_quantize_ops(self) -> "_Quantizer":
        return self

    def convert(self, tensors: dict[str, Any], *, model: Any, **others: Any) -> dict[str, Tensor]:
        """transformers calls this with each weight that it has read, and assigns what it returns."""
        values = {name: value[0] if isinstance(value, list) else value for name, value in tensors.items()}
        try:
            return {name: self._take(model, name, value) for name, value in values.items()}
        except GemcutError as error:  # transformers would bury it in its loading report
            self.fault = self.fault or error
            return values

    def _take(self, model: Any, name: str, values: Tensor) -> Tensor:
        if not self.param_needs_quantization(model, name) or values.dtype != self.dtype:
            return values
        owner, _, part = name.rpartition(".")
        module = model.get_submodule(owner)
        if values.shape != (wanted := module.get_parameter(part).shape):
            raise CheckpointError(
                f"the checkpoint gives {name} the shape {list(values.shape)}, but the model needs "
                f"{list(wanted)}; correct the config's sizes"
            )
        setattr(module, part, nn.Parameter(values))
        # A stack of experts has two weights, and layers that share a layer scale need each other's.
        has_layer_scale = kind_of(self.streamed[owner].format).has_layer_scale
        group = fused_with(owner, self.streamed) if has_layer_scale else (owner,)
        parameters = [parameter for one in group for parameter in model.get_submodule(one).parameters()]
        if any(parameter.is_meta for parameter in parameters):
            return values
        self.packed |= convert(model, {one: self.streamed[one] for one in group})
        held = {id(parameter) for one in group for parameter in self.packed[one].parameters()}  # the biases
        for matrix in (
            parameter for parameter in parameters if parameter.dim() > 1 and id(parameter) not in held
        ):
            matrix.data = matrix.new_zeros(()).expand(matrix.shape)
        return module.get_parameter(part)

    def postprocess_model(self, model: Any, **others: Any) -> Any:
        """Leaves the model as `load` would, with no trace of this quantiser."""
        if self.fault:
            raise self.fault
        self.remove_quantization_config(model)
        devices = getattr(model, "hf_device_map", None) or {}
        if is_spread := len(set(devices.values())) > 1:
            _remove_dispatch_hooks(model)

        selection = self.request.select(model)
        rest = {name: recipe for name, recipe in selection.recipes.items() if name not in self.packed}
        left = {name: reason for name, reason in selection.left.items() if name not in self.packed}
        layers = self.packed | convert(model, rest)
        self.packed, self.streamed = {}, {}
        install(model, replace(selection, packed=tuple(layers), left=left), layers, self.policy)
        if is_spread:
            Placement({name: choose_device(device) for name, device in devices.items()}).connect(model)
        if isinstance(model, GenerationMixin):
            set_fast_generate(model)
        return model


def _remove_dispatch_hooks(model: nn.Module) -> None:
    """accelerate has hooked the plain layers, and a hooked layer would not be replaced."""
    from accelerate.hooks import remove_hook_from_submodules

    remove_hook_from_submodules(model)
    for module in model.modules():
        if getattr(vars(module).get("forward"), "__func__", None) is type(module).forward:
            del module.forward  # accelerate puts it back as an attribute of the instance
