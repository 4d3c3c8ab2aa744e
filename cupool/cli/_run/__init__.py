"""`cupool run`: an unmodified program on cupool.

The command replaces itself with a real `python`, so arguments, signals and exit status need no imitation. That
process, and every Python process below it, finds boot/sitecustomize.py on its path, which calls `_process.start`.
Each appends its figures to one ledger, and at its exit the first has `_finish` print them.
"""
