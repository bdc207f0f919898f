"""FLOPs, MFU, and samples and tokens a second."""
