"""The folder that `cupool run` puts on PYTHONPATH. It must hold no other module."""
