"""The asyncio interface, which runs the blocking SDK on threads."""
