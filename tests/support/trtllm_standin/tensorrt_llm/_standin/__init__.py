"""The workings of the stand-in, which the real library does not have."""
