"""`generate()` through a static cache and CUDA graphs.

switch.py    puts the loop into a model, and takes it out
decoder.py   one model's choice of loop, and what it keeps between calls
obstacles.py what only the stock loop can serve
loop.py      the token loop
session.py   the cache and the captured step
forward.py   a step that is the model's own forward
llama.py     reads a Llama-like model; fused.py is its fused step, and probe.py checks that
"""
