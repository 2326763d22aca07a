"""The sources for shards of records: TFRecord files and WebDataset tars."""
