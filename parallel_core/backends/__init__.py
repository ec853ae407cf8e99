"""Who does the local arithmetic of a layer. Nothing here communicates."""
