"""The check that an untested GPU makes before its first step."""

import pytest
import torch

from gemcut.backend.torch.ops import attention, junction, latent, lora, recurrent, sampling
from gemcut.engine import selfcheck
from gemcut.errors import CoreError


def check(head_size=64, dtype=torch.bfloat16, device="cuda:0"):
    device = torch.device(device)
    selfcheck.check_step.__wrapped__(device, dtype, head_size)
    for kind in selfcheck.TRIALS:
        selfcheck.check_part.__wrapped__(device, dtype, kind)
    selfcheck.check_sampler.__wrapped__(device)


def test_the_trials_run_on_the_references():
    """They are built from the architectures' blocks, which can change where there is no GPU to notice."""
    check(device="cpu")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("head_size", "dtype"), [(64, torch.bfloat16), (128, torch.float16), (80, torch.bfloat16)]
)
def test_right_kernels_pass(head_size, dtype):
    check(head_size, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("module", "skipped"),
    [
        (attention, "append"),
        (attention, "attend"),
        (lora, "lora_up"),
        (sampling, "sample"),
        (recurrent, "recurrent_norm"),
        (latent, "latent_append"),
        (junction, "join"),
    ],
)
def test_a_kernel_that_does_nothing_is_caught(module, skipped, monkeypatch):
    launch = module.launch
    monkeypatch.setattr(module, "launch", lambda name, *rest: name == skipped or launch(name, *rest))
    with pytest.raises(CoreError, match="are wrong on"):
        check()
