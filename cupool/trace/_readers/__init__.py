"""Reads every kind of trace into the model. `_read` is the way in."""
