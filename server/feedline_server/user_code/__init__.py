"""Running code that users wrote, and knowing when it has changed."""
