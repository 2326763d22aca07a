"""What the server keeps on disk between runs. Any of it can be deleted at any time, and is then made again."""
