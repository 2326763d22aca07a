"""What the client and the server share: the wire codec, schemas, errors, states and epoch arithmetic."""
