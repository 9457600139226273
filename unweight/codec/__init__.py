"""Arrays to chunks and back. docs/format.md specifies the bytes."""
