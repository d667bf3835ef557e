"""Encoders, the tile scorer and aggregators."""
