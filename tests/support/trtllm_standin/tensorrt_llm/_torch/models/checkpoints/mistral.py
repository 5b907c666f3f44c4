"""Its presence says that the release reads Mistral's own format."""
