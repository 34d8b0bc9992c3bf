"""Running a file in LiteRT against its source in eager PyTorch, and finding the module at fault.

`verifier.py` has the steps in order, and `divergence.py` those of the search for a fault. `answers.py` judges
in a task's own measure.
"""

from torch2tfl.verification import snr, tolerance
from torch2tfl.verification.answers import Exam, Question
from torch2tfl.verification.reference import widened
from torch2tfl.verification.signatures import Background, matched, verify_signatures
