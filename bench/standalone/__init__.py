"""`bench eval`: attacking one model, outside any run."""
