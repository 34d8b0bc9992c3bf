"""The runtime's operators, declared once each, a family a file. `tfl` has them all. It loads without torch.

`shaping` and `size_arithmetic` build common expressions from them, `bounds` proves the ranges of their results, and
`roles` finds their operands in a written file.
"""
