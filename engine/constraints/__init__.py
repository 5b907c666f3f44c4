"""Constrained output.

`check.py` is the way in. It refuses a constraint, or puts it in a form that an engine's grammar backend
enforces. `enforceable.py` lists the steps that a JSON schema goes through, and `tidy.py` first mends a tool's
schema. `guide.py` enforces a constraint token by token, for the embedded engine.
"""
