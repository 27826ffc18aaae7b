"""One module for each built-in adapter format."""
