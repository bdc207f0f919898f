"""The HTML report: one file, with its data and its chart library inside."""
