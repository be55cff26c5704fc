"""kernels/latent/latent.h, as ctypes sees it."""

from ctypes import POINTER, Structure, c_float, c_int32, c_void_p

from gemcut.core.abi import Queue, Weight, fields

LATENT_WIDTH = 512
ROTARY_WIDTH = 64
LATENT_ROWS = 32
MOST_KEY_SIZE = 256


class LatentProjection(Structure):
    _fields_ = (
        fields(Weight, "weight")
        + fields(c_void_p, "x out")
        + fields(c_int32, "x_row_stride x_head_stride type rows heads key_size value_size latent_size")
    )


class LatentAttention(Structure):
    _fields_ = (
        fields(c_void_p, "compressed normed_queries query_gain latent_gain absorbed rotary out parts")
        + fields(c_void_p, "pages spans tables positions frequencies")
        + fields(c_float, "scale rotary_scale query_epsilon latent_epsilon")
        + fields(c_int32, "type rows span_count span_tokens heads query_rank latent_size rotary_size")
        + fields(c_int32, "rotary_row_stride rotary_head_stride interleaved shares")
    )


# What each function takes.
ARGUMENTS = {
    **dict.fromkeys(("latent_append", "latent_attend"), (Queue, POINTER(LatentAttention))),
    **dict.fromkeys(("latent_absorb", "latent_expand"), (Queue, POINTER(LatentProjection))),
}
