"""Puts every collective into the graphs of torch.compile, torch.export and make_fx.

`reader` turns a call of a group's method into a `Call`, and `recorder` turns that into the ops of `ops` or
torch's functional collectives. `proxy` drives them for the tools that run the user's Python, and `dynamo` for
the one that reads it.
"""
