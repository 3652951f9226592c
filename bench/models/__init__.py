"""Models behind one interface, `Classifier`."""
