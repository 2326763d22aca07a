"""Sources whose files hold many samples each. A format only parses; all are then typed, indexed and read alike."""
