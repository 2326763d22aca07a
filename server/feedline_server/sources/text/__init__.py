"""The sources for tables that are kept as text: CSV and JSON.

`files` decodes a file of either format. For CSV, `layout` finds the delimiter (`dialect`) and the names (`header`),
`tokenizer` and `cells` split the rows, `columns` types them, and `csv_rows` runs those steps in order.
"""
