"""TFL graph to TFL graph: the same results, sooner. Each module here is one idea, and `order.py` runs them."""

from torch2tfl.passes.order import optimise
