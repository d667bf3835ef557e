"""Feature files of CLAM, TRIDENT and STAMP, and bare arrays: finding, reading and writing them."""

from wsimil.store.foreign.bag import ForeignBag
from wsimil.store.foreign.finding import find_bags
from wsimil.store.foreign.reading import read_bag
from wsimil.store.foreign.writing import LAYOUTS, write_bag

__all__ = ["LAYOUTS", "ForeignBag", "find_bags", "read_bag", "write_bag"]
