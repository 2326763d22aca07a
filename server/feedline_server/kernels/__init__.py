"""Turns an image file's bytes into its pixels in a batch. Only the reference kernel imports TensorFlow."""
