"""The pools, their options, `install`, and what they say when memory runs out."""
