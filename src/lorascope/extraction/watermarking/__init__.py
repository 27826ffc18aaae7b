"""The watermark's keyed signal, its stored evidence, and the tests that attribute a clone to an API key."""
