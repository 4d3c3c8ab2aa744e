"""`cupool run`: an unmodified program on cupool.

For a Python file or module, the command replaces itself with a real `python`, so arguments, signals and exit status
need no imitation. Any other command runs as the child of `_supervise`. Every Python process of the run finds
boot/sitecustomize.py on its path, which calls `_process.start`. Each appends its figures to one ledger, and when the
first process ends, `_finish` prints them.
"""
