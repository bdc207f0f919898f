"""The HTML report, the timeline, the live view and run comparison."""
