"""What the file commands do: compress, decompress, verify, inspect and the store."""
