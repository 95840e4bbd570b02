"""The retries, rate limit and batch splitting that HTTP and gRPC endpoints share."""
