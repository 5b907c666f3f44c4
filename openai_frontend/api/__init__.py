"""The wire: one package for each dialect, over shared bodies, errors and streaming."""
