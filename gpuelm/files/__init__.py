"""Model files. docs/model-files.md defines the format. Private."""
