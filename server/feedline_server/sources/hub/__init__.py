"""Datasets in Hugging Face's layouts: which files make up a split, and what their columns mean."""
