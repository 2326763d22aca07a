"""The parts of the `tokenize` step.

`model_files` finds a tokenizer's files, and `tokenizer` loads it. `documents` makes the tokens of a slice's samples,
with the help of `words` for texts and of `chat_template` for conversations. `work` fills the cache with them.

The libraries take time to import, so only `model_files` is imported before a pipeline uses the step.
"""
