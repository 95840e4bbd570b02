"""Long-running work in separate processes, which can be killed or crash in isolation."""
