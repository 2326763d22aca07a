"""What callers see: gRPC, HTTP, access control, metrics and the status page."""
