"""Prints the demo's output. The folder is plain parquet."""

import pyarrow.parquet as pq

for row in pq.read_table("out/demo").to_pylist():
    print(f"\n{row['note']}\n  -> {row['generated_text'].strip()}")
