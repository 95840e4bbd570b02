"""Every feature, through the SDK, the CLI and raw gRPC."""
