"""Expansions: an operator computed from other operators, for a runtime that lacks its kernel or gets it wrong.

Each is a rule, written once. A target names those that it needs in a `RuleSet`.
"""

from torch2tfl.transforms.expansions import functions, integers, movement, quantized, reductions
