"""Each kernel in plain torch. These are the production path on CPU, so they work in cache-sized blocks."""
