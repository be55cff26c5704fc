"""`gemcut.Engine`: a transformers model and its tokenizer, over the engine's continuous batching.

engine.py     the public class
opening.py    builds the scheduler, the executor and the KV cache for a model
unfused.py    the slow path, through the model's own forward
scales.py     a checkpoint's scales for the FP8 cache
requests.py   from prompts and options to checked requests
text.py       from an answer's tokens to text
defaults.py   a model's own sampling settings
schemas.py    JSON schemas as constraints
"""
