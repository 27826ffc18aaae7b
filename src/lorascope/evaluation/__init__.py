"""Task metrics, the sentiment judge and the code sandbox."""
