"""Running a file in LiteRT. It loads without torch."""

from torch2tfl.runtime.entries import Entry, Port, entries_of
from torch2tfl.runtime.model_file import ModelFile
from torch2tfl.runtime.runner import Runner
from torch2tfl.runtime.session import Session
