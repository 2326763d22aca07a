"""Folders of files: how they are listed, what their names say about classes and splits, and `image_folder`."""
