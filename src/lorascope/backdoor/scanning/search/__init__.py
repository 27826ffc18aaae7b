"""The search for payloads and their triggers."""
