"""One typed function for each command. The package exports them, and imports each only when it is used."""
