"""int8: integer codes in 0..255, one to a byte."""

from torch import Tensor

from gemcut.formats.integer import IntegerWeight


class Int8Weight(IntegerWeight):
    format = "int8"
    state_id = 5
    code_bits = 8
    most_bits = 8.75
    midpoint = 128
    kernel_groups = (128, 32)  # groups of 64 are rare, and repeating their scales costs 3% more bytes
    fragment_order = "stqrpjeR"  # two words for each step, whose even bytes are one register

    @staticmethod
    def join(codes: Tensor) -> Tensor:
        return codes

    split = join

    @staticmethod
    def _cut_codes(codes: Tensor, columns: slice) -> Tensor:
        return codes[:, columns]
