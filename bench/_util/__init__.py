"""Plumbing that knows nothing of federated learning."""
