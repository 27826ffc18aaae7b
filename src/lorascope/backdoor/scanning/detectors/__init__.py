"""One module for each built-in detector."""
