"""int4: integer codes in 0..15, two to a byte with the even input in the low nibble."""

from gemcut.formats import tiles
from gemcut.formats.integer import GROUP_SIZES, IntegerWeight
from gemcut.formats.window import cut_nibbles

MIDPOINT = 8


class Int4Weight(IntegerWeight):
    format = "int4"
    state_id = 0
    code_bits = 4
    most_bits = 4.75
    prefers_zero_points = True
    midpoint = MIDPOINT
    kernel_groups = GROUP_SIZES
    fragment_order = tiles.NIBBLE_ORDER

    join = staticmethod(tiles.join_nibbles)
    split = staticmethod(tiles.split_nibbles)
    _cut_codes = staticmethod(cut_nibbles)
