"""Process-level services: files, atomic output, the Hub, Ray and progress."""
