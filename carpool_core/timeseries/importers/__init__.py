"""Import of CSV, Excel, Parquet and JSON files, and of DataFrames. The stages, in execution order:

1. `formats`: decode bytes to columns of text, within `limits`.
2. `inference`: find the header row, the layout, and the time, sensor and value columns.
3. `parsers`: convert text to timestamps, numbers and coordinates, and local time to UTC.
4. `cleaning`: align to one interval, drop out-of-range values, and merge into one table.
"""
