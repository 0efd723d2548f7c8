"""Generating text: requests, the decoding loop, and the streams that hand its results out."""
