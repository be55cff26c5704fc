"""Whole models: load, save, swap layers, explain, generate."""
