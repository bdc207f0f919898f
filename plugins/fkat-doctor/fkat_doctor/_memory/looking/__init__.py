"""Measures the live job. Nothing here makes a finding."""
