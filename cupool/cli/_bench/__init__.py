"""Replays allocation traces on cupool and on other pools. This is the work behind `cupool bench`."""
