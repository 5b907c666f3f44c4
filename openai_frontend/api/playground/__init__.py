"""The playground: a static page that uses only the public API."""
