"""The sources that are made of other sources: `mix`, `zip` and `join`."""
