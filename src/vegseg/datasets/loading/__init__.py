"""From directories of files to a data module: pairing, class tables, metadata, splits and statistics."""
