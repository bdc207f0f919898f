"""Each validation's metrics as a JSON file."""
