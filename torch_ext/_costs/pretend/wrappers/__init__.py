"""The state that torch's parallel wrappers keep between steps, and how a dry run restores it.

Each module lists `HOOKS` on the first thing that its wrapper does in a pass, and `PRETENCES` for what cannot
work without peers or values. Importing one imports the wrapper, which takes a second.
"""
