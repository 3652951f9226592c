"""Finding, loading and identifying defences, attacks and users' model files."""
