"""Nothing in this file marks its two strings as secrets. The job has them in its arguments and its environment."""

kept = []


def fetch():
    kept.append((bytearray(1_000_000), "CANARY-jwt", "/CANARYabcdEFGH0123456789+abcd/EFGH01234"))
