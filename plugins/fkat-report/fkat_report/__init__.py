"""The HTML report, the live view and run comparison."""
