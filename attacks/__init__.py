"""The built-in attacks, one per file, written against the public names of `bench`."""
