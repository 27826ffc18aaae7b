"""Makes backdoored test adapters."""
