"""TFL graph to flatbuffer. No code here is specific to an operator: the declarations say how each is written."""

from torch2tfl.serialize.writer import NamedGraph, write
