"""Sends one message on a crash or a hang, to a webhook or a command."""
