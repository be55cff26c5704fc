"""`quant_method: mxfp4`, as in OpenAI's gpt-oss: only the experts are quantised, a block's in one stack."""

import re
from operator import itemgetter

from gemcut.checkpoints.layouts import describe_mxfp4
from gemcut.checkpoints.reader import Reader, StoredLayer, StoredWeight
from gemcut.checkpoints.settings import Settings
from gemcut.checkpoints.shards import StoredTensor
from gemcut.checkpoints.stacks import MAX_EXPERTS
from gemcut.errors import CheckpointError
from gemcut.formats.mxfp4 import GROUP

_STACK = re.compile(r"(.*\bexperts)\.(gate_up_proj|down_proj)_(blocks|scales)")


class GptOssReader(Reader):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        settings.refuse_other_keys(())

    def by_layer(self, tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
        """Each expert gets a `gate_up_proj`, whose gate and up rows alternate, and a `down_proj`.

        The biases stay stacked.
        """
        result = {}
        for name, tensor in tensors.items():
            if not (match := _STACK.fullmatch(name)):
                result[name] = tensor
                continue
            block, projection, part = match.groups()
            stack = _as_matrices(tensor, part)
            for expert in range(stack.shape[0]):
                result[f"{block}.{expert}.{projection}.{part}"] = stack.view(itemgetter(expert))
        return result

    def is_quantized(self, layer: StoredLayer) -> bool:
        return "blocks" in layer or "scales" in layer

    def describe(self, layer: StoredLayer) -> StoredWeight:
        return describe_mxfp4(layer, "blocks", "scales")


def _as_matrices(stack: StoredTensor, part: str) -> StoredTensor:
    tail = (GROUP // 2,) if part == "blocks" else ()
    if len(stack.shape) < 3 or stack.shape[3:] != tail or not 0 < stack.shape[0] <= MAX_EXPERTS:
        wanted = ", ".join(map(str, (f"up to {MAX_EXPERTS} experts", "outputs", f"inputs / {GROUP}", *tail)))
        raise CheckpointError(
            f"{stack.file}: {stack.name} has the shape {list(stack.shape)}, not [{wanted}]; "
            "use another checkpoint of this model"
        )
    return stack.view(lambda values: values.flatten(2))
