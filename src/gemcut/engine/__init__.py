"""One forward for prefill and decoding, over a ragged batch and a paged KV cache. It imports no transformers.

A step is one forward over some tokens of some sequences, with a row for each token and no padding.

scheduler.py    chunked prefill: which tokens of which sequences make up a step
cache.py        the paged KV cache, and each sequence's page tables
states.py       the slots in which recurrent layers keep each sequence's state
batch.py        a step's positions and page tables, as the kernels read them
runner.py       runs a step, as a CUDA graph (graphs.py) where it is small enough
network.py      a whole model: the blocks of architectures/, made of parts/
stream.py       the residual stream, which decides what is fused
sandwich.py     the same for blocks with a norm after each part
sampler.py      from logits to tokens
selfcheck.py    compares the kernels with their references, on a GPU that they were never tested on

Many requests at once, for `gemcut.Engine`:

request.py      one request's state and answer; options.py has what it asks for
continuous.py   continuous batching and pre-emption, over the prefix cache of prefixes.py and snapshots.py
pipeline.py     runs those steps on an executor (executor.py), with the host a step ahead
sizing.py       fits the cache and the recurrent states to the free memory
draws.py        sampling and log-probabilities, with settings for each row
drafts.py       speculative decoding
"""
