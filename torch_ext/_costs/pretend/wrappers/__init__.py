"""The state that torch's parallel wrappers keep between steps, and how a dry run restores it.

A module lists `HOOKS` on the first thing that its wrapper does in a pass, and `PRETENCES` for what cannot
work without peers or values. Each gets the snapshot, the function that it replaces, and the arguments.
Importing a module imports its wrapper, which takes a second.
"""
