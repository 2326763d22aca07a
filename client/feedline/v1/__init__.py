"""Generated from proto/feedline/v1/feedline.proto by `make proto`."""
