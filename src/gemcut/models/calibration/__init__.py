"""Calibrated quantisation: GPTQ block by block, on given text or the model's own."""
