"""HTTP plumbing that every dialect shares: the gateway, request bodies, replies and event streams."""
