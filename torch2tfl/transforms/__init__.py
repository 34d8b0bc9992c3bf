"""What passes and targets share: rule sets and their driver, and the rewrites that several of them need.

`expansions` compute an operator from others, `narrowing` turns int64 into int32, and `ranks` folds axes together.
`masks` tells masked scores from real ones.
"""

from torch2tfl.transforms.rules import RuleSet, plain, run_passes, uniform
