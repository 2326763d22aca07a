"""The sources whose files are text: CSV, JSON and plain text.

`files` decodes a file of any format. For CSV, `layout` finds the delimiter (`dialect`) and the names (`header`),
`tokenizer` and `cells` split the rows, `columns` types them, and `csv_rows` runs those steps in order.
"""
