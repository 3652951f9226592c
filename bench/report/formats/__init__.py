"""Writing tables and figures in each format."""
