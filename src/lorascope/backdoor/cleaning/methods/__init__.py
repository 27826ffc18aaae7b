"""The built-in cleaning methods, one in each module."""
