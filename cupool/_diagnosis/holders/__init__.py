"""Finds what keeps blocks alive, by following references from the program's variables to its arrays.

The search runs none of the program's code, keeps no reference when it ends, and stops when its time is up.
`search` is the way in, and `model` has what comes out.
"""
