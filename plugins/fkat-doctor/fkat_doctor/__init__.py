"""Names the line that makes a job slow or leak."""
