"""The check of cupool on a real GPU. It starts before cupool is built, so it imports nothing of it."""
