"""A CUDA caching allocator for CuPy."""
