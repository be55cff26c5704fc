"""Whole models: load, save, swap layers, explain, generate."""

from gemcut.models import moved

moved.register()
