"""transformers' `generate` as a client of the engine.

A model decodes in one of three loops: "fused" (the engine), "graph" (its own forward in a CUDA graph) or
"stock" (transformers' own). The first two are the fast loop.

switch.py          puts the fast loop into a model, and takes it out
decoder.py         one model's fast loop, and what it keeps between calls
choice.py          which loop a model takes, by the checks of obstacles.py and trainers.py
probe.py           compares the engine with the model's own code, on the small copy that twin.py builds
prepared.py        binds the engine to the model's weights
changes.py         notices that a model has changed
call.py            a call's arguments and its prompt, with media.py for multimodal inputs
loop.py            the token loop, over sampling.py and stopping.py. Its logits come from one of:
engine_client.py   the engine, with caches.py copying between its pages and transformers' cache
speculation.py     the same, with speculative decoding
forward.py         the model's own forward, captured
"""
