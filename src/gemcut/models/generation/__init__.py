"""transformers' `generate` as a client of the engine.

switch.py          puts the fast loop into a model, and takes it out
decoder.py         one model's loop, and what it keeps between calls
choice.py          which loop a model takes, from obstacles.py, trainers.py and probe.py
changes.py         notices that a model has changed
call.py            a call's arguments, and its prompt
loop.py            the token loop, over sampling.py and stopping.py. Its logits come from one of:
engine_client.py   the engine, with caches.py between its pages and transformers' cache
speculation.py     the same, with drafted tokens
forward.py         the model's own forward, captured
"""
