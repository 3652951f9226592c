"""Planning, storing and carrying out runs."""
