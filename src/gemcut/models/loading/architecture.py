"""From a checkpoint's config to a transformers model whose weights are not there yet."""

import copy
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode
from transformers import CONFIG_MAPPING, PreTrainedConfig, PreTrainedModel

from gemcut.checkpoints import Checkpoint
from gemcut.errors import CheckpointError, GemcutError
from gemcut.models import compat
from gemcut.models.loading import limits
from gemcut.models.loading.generation_settings import (
    GENERATION_CONFIG,
    generation_config,
    use_custom_generate,
)
from gemcut.models.loading.wanted import AS_STORED, Wanted

LARGE_BYTES = 1 << 24
_building = threading.Lock()  # transformers' contexts change process-wide state


def is_computed(model: PreTrainedModel, name: str, tensor: Tensor) -> bool:
    """Whether a checkpoint may lack this tensor. A trainable one never qualifies: it would be random."""
    return not tensor.requires_grad and compat.may_be_missing(model, name)


def can_initialise(outline: PreTrainedModel) -> bool:
    """Whether transformers' initialisation runs on this model, or fails on a weight that is absent."""
    for tensor in (*outline.parameters(), *outline.buffers()):
        compat.mark_initialised(tensor)
    try:
        with _building, torch.device("meta"):
            outline.initialize_weights()
    except AttributeError:
        return False
    except (RuntimeError, NotImplementedError):  # it needs values, which the meta device lacks
        pass
    return True


class _UntouchedZeros(TorchFunctionMode):
    """Takes a large `torch.zeros` from NumPy, whose zero pages cost neither time nor memory until written.

    Llama 4's constructor starts each block's experts as gigabytes of zeros, which are dropped at once.
    """

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.zeros:
            blank = torch.empty(*args, **kwargs)
            if blank.is_cpu and blank.nbytes >= LARGE_BYTES and not blank.requires_grad:
                return torch.from_numpy(np.zeros(blank.nbytes, np.uint8)).view(blank.dtype).view(blank.shape)
        return func(*args, **kwargs)


class Architecture:
    def __init__(
        self, checkpoint: Checkpoint, trust_remote_code: bool = False, wanted: Wanted = AS_STORED
    ) -> None:
        self.checkpoint, self.trust_remote_code, self.wanted = checkpoint, trust_remote_code, wanted
        limits.check_counts(checkpoint, checkpoint.config)
        # Before the weights, so that a cache which has those also knows whether there is such a file.
        checkpoint.source.find(GENERATION_CONFIG)
        with self._blaming_the_config():
            self.config = wanted.config_for(checkpoint.source.name) or self._read_config()
            self.model_class = wanted.model_class or self._find_model_class()

    def outline(self, dtype: torch.dtype, stored_tensors: int | None = None) -> PreTrainedModel:
        """The model on the meta device. It takes no memory, whatever sizes the config claims."""
        model = self._build(dtype, torch.device("meta"), stored_tensors)
        tables = [buffer for _, buffer in model.named_non_persistent_buffers()]
        tables += [
            tensor
            for name, tensor in model.state_dict(keep_vars=True).items()
            if is_computed(model, name, tensor)
        ]
        limits.check_outline(self.checkpoint, model, tables)
        return model

    def without_weights(self, dtype: torch.dtype) -> PreTrainedModel:
        """The model with its stored tensors on the meta device, and its computed ones on the CPU."""
        with _UntouchedZeros():
            model = self._build(dtype, torch.device("cpu"))
        for name, parameter in list(model.named_parameters()):
            compat.mark_initialised(parameter)
            if is_computed(model, name, parameter):
                owner, _, part = name.rpartition(".")
                table = nn.Parameter(torch.empty_like(parameter, device="cpu"), requires_grad=False)
                setattr(model.get_submodule(owner), part, table)
        # Computes the tables again, as from_pretrained does: a constructor may have used 16 bits.
        with _building, self._blaming_the_config():
            model.initialize_weights()
        if model.can_generate():
            model.generation_config = generation_config(self.checkpoint)
            if self.trust_remote_code:
                with self._blaming_the_config():
                    use_custom_generate(model, self.checkpoint)
        return model

    def _build(
        self, dtype: torch.dtype, device: torch.device, stored_tensors: int | None = None
    ) -> PreTrainedModel:
        most = limits.most_parameters(stored_tensors)
        with (
            _building,
            self._blaming_the_config(),
            self._parameters_on_meta(most),
            compat.skipping_initialisation(),
        ):
            with device:
                model = compat.from_config(
                    self.model_class, copy.deepcopy(self.config), dtype=dtype, **self.wanted.arguments
                )
            model.tie_weights()
        for pattern, kept_dtype in compat.dtype_plan(model, dtype).items():
            for name, tensor in model.state_dict(keep_vars=True).items():
                if tensor.is_floating_point() and re.search(pattern.replace("*", ".*"), name):
                    tensor.data = tensor.data.to(kept_dtype)
        return model.eval()

    def _parameters_on_meta(self, most: int) -> AbstractContextManager[Any]:
        thread, count = threading.get_ident(), 0

        def empty(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter | None:
            nonlocal count
            if threading.get_ident() != thread:
                return None
            if (count := count + 1) > most:
                raise limits.absurd(self.checkpoint, f"calls for over {most} weight tensors")
            return None if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)

        return register_module_parameter_registration_hook(empty)  # type: ignore[arg-type]

    def _read_config(self) -> PreTrainedConfig:
        values = copy.deepcopy(self.checkpoint.config)
        kind = str(values.get("model_type")).strip()
        kind = kind if kind in CONFIG_MAPPING else kind.lower()
        if kind == "mistral" and "layer_types" in values:
            kind = "ministral"  # as AutoConfig reads it: Mistral's own class ignores layer_types
        config_class = self._remote_class("AutoConfig")
        if config_class is None:
            if kind not in CONFIG_MAPPING:
                remedy = "check its spelling, or upgrade transformers"
                if "auto_map" in values:
                    remedy = "it brings its own code, which `trust_remote_code` lets run, if you trust it"
                raise CheckpointError(
                    f"{self.checkpoint.config_file}: transformers {transformers.__version__} does not know "
                    f"the model_type {values.get('model_type')!r:.80}; {remedy}"
                )
            config_class, values["model_type"] = CONFIG_MAPPING[kind], kind
        for key in ("dtype", "torch_dtype"):
            if isinstance(values.get(key), str):
                values[key] = values[key].strip().lower().removeprefix("torch.")
        values = compat.decode_special_floats(config_class, values)
        return config_class.from_dict(values, name_or_path=self.checkpoint.source.name)

    def _find_model_class(self) -> type[PreTrainedModel]:
        if remote := self._remote_class("AutoModelForCausalLM", "AutoModelForSeq2SeqLM", "AutoModel"):
            return remote
        for name in self.config.architectures or []:
            named: Any = getattr(transformers, name, None)
            if getattr(named, "config_class", None) is type(self.config) and issubclass(
                named, PreTrainedModel
            ):
                return named
        for task in ("SEQ_TO_SEQ_CAUSAL_LM_", "IMAGE_TEXT_TO_TEXT_", "CAUSAL_LM_"):
            classes = getattr(transformers, f"MODEL_FOR_{task}MAPPING")
            if type(self.config) in classes:
                return classes[type(self.config)]
        raise CheckpointError(
            f"{self.checkpoint.config_file}: `architectures` names no class of transformers that fits the "
            f"model_type {self.config.model_type!r}; correct it"
        )

    def _remote_class(self, *kinds: str) -> Any:
        offered = self.checkpoint.config.get("auto_map") or {}
        kind = next((kind for kind in kinds if self.trust_remote_code and kind in offered), None)
        if kind is None:
            return None
        source = self.checkpoint.source
        remote = compat.get_class_from_dynamic_module(
            offered[kind], source.name, revision=source.revision, **source.access.options
        )
        remote.register_for_auto_class(kind)
        return remote

    @contextmanager
    def _blaming_the_config(self) -> Iterator[None]:
        """transformers raises any type of exception for a bad value. This makes it a `CheckpointError`."""
        try:
            yield
        except GemcutError:
            raise
        except Exception as error:
            cause = " ".join(str(error).split())[:400]
            if self.wanted != AS_STORED:
                raise CheckpointError(
                    f"transformers cannot build {self.checkpoint.source.name} as it was asked for "
                    f"({type(error).__name__}: {cause}); check `config` and `attn_implementation`"
                ) from error
            raise CheckpointError(
                f"transformers cannot build the model that {self.checkpoint.config_file} describes "
                f"({type(error).__name__}: {cause}); correct the file, or upgrade transformers"
            ) from error
