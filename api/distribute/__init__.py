"""Training across workers."""

from farhand.distribute._collectives import all_reduce, broadcast, reduce
from farhand.distribute._coordinator import Coordinator
from farhand.distribute._strategy import MirroredStrategy

__all__ = ["Coordinator", "MirroredStrategy", "all_reduce", "broadcast", "reduce"]
