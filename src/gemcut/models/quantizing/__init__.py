"""Selecting a model's layers, and replacing them with quantised ones."""
