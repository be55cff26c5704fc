"""The sizes at which one kernel overtakes another."""


def decode_rows(hopper: bool) -> int:
    """Up to here the decode kernel is the fastest. It reads the weights again for every 16 rows."""
    return 8 if hopper else 16


# Above this FP8 weights meet FP8 activations, where the GPU has `wgmma`.
W8A16_ROWS = 32
# But not in a layer with this few inputs, where quantising x costs about what the faster product saves.
W8A16_INPUTS = 512
# Up to here the fused decoding step keeps the decode kernel, whose epilogue spares it three launches a block.
FUSED_ROWS = 16
