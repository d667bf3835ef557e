"""Pixels and geometry: opening slides, decoding, tissue, grids and annotations."""
