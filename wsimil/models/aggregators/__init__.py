"""Aggregators, one file each; `registry` names them."""
