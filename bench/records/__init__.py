"""Records, the scores that follow from them, and their submission. Nothing here imports torch."""
