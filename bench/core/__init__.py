"""What a plug-in sees: examples, the classifier, the threat, losses, defences and attacks."""
