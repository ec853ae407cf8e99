"""Each kernel in Triton, with its launcher. Nothing imports this package until a launcher is needed."""
