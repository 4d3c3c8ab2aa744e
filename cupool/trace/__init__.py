"""Recording what a program allocates, and reading and reporting such records."""

__all__: list[str] = []
