"""One module for each built-in model task."""
