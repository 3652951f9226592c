"""The image modality: its data sets, its models and its defaults."""
