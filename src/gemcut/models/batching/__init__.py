"""`gemcut.Engine`: a transformers model and its tokenizer, over the engine's continuous batching.

engine.py     the public class
opening.py    from a model to a pipeline, with its cache
unfused.py    the slow path, through the model's own forward
scales.py     a checkpoint's scales for the FP8 cache
text.py       from prompts to tokens, and from tokens to text
defaults.py   a model's own sampling settings
schemas.py    JSON schemas as constraints
"""
