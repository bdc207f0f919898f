"""What the tests of all distributions share."""
