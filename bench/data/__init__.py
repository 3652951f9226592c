"""Splits and partitions, which are the same for any modality."""
