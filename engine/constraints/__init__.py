"""Constrained output on llguidance: `check` vets a constraint, and `guide` enforces it token by token."""
