"""Whether the other readers of a saved folder, stock transformers and vLLM, can open it."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from transformers import PreTrainedModel

from gemcut.backend.torch.linear import Linear
from gemcut.checkpoints.writer import Writer, is_expert
from gemcut.models.loading.activations import ScaledActivation
from gemcut.models.saving import gpt_oss
from gemcut.models.saving.stock import StockReader, why_bitsandbytes_fails
from gemcut.models.saving.vllm import why_vllm_fails

STOCK, VLLM = "stock transformers", "vLLM"

Faults = Iterable[tuple[str, str]]  # why a reader cannot open a folder: pairs of a cause and its remedy


class Review(NamedTuple):
    caveats: dict[str, list[str]]  # by reader, the reasons why it cannot open the folder
    settings: dict[str, Any]  # that transformers needs added to the quantization_config


def review(
    model: PreTrainedModel, outline: PreTrainedModel | None, writer: Writer, packed: dict[str, Linear]
) -> Review:
    """`outline` is the model as transformers would build it from the folder; None for remote code."""
    layers, settings = writer.layers, {}
    stock: Faults = ()
    vllm: Faults = ()
    if isinstance(writer, gpt_oss.GptOssWriter):
        pass  # both read the published layout
    elif model.config.model_type == gpt_oss.MODEL_TYPE and any(map(is_expert, packed)):
        stock = vllm = [gpt_oss.FAULT]
    elif writer.is_bitsandbytes:
        stock = why_bitsandbytes_fails(outline, layers) if outline else ()
        vllm = [("it has no bitsandbytes method of its own", 'quantise to "int4"')]
    else:
        replaced = {name for name, layer in packed.items() if vars(layer).get("replaces") == "Conv1D"}
        conv1d = {name for name, layer in layers.items() if layer.names[-1] in replaced}
        vllm = why_vllm_fails(layers, writer.plain, conv1d)
        if outline is not None:
            reader = StockReader(outline, layers, writer.plain)
            stock, settings = reader.faults(), {"dequantize": True} if reader.should_dequantize() else {}
    return Review({STOCK: _reasons(stock, model), VLLM: _reasons(vllm, model)}, settings)


def _reasons(faults: Faults, model: PreTrainedModel) -> list[str]:
    """Keeps the first cause for each remedy, since most causes repeat for many layers."""
    causes: dict[str, str] = {}
    if any(isinstance(module, ScaledActivation) for module in model.modules()):
        causes["keep the AWQ checkpoint"] = "it takes AWQ's activation scales from no other format"
    for cause, remedy in faults:
        causes.setdefault(remedy, cause)
    return [f"{cause} (for that reader, {remedy})" for remedy, cause in causes.items()]
