"""What the pools need from CuPy: its memory types and hooks, and the lifetimes of its streams and graphs."""
