"""One client's step, and the rounds."""
