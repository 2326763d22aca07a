"""The steps that change each whole batch, after its features and labels have been picked."""
