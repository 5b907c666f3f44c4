"""What the dialects share: validation, sampling fields, errors and event streams. No part knows of HTTP."""
