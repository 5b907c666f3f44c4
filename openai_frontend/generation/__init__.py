"""The one road from a Job to its events."""
