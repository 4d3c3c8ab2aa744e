"""Small helpers that know nothing of CUDA: errors, sizes, text, files and tables of call sites."""
