"""Where the memory is, who holds it, and what to do when it runs out."""
