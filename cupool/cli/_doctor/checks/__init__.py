"""The checks of `cupool doctor --check`: each assumption that cupool makes of a GPU, tested on device 0."""
