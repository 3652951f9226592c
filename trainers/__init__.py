"""The built-in defences, one per file, written against the public names of `bench`."""
