"""Running a file in LiteRT against its source in eager PyTorch, and finding the module at fault.

`verifier.py` has the steps in order, and `divergence.py` those of the search for a fault. `answers.py` judges
in a task's own measure.
"""

from typing import TYPE_CHECKING

from torch2tfl.overheads import on_first_use

if TYPE_CHECKING:
    from torch2tfl.verification.answers import Exam, Question
    from torch2tfl.verification.candidates import try_out
    from torch2tfl.verification.float16 import in_each_precision
    from torch2tfl.verification.job import Background
    from torch2tfl.verification.reference import widened
    from torch2tfl.verification.signatures import matched, verify_signatures
else:
    __getattr__ = on_first_use(
        __name__,
        answers=["Exam", "Question"],
        float16=["in_each_precision"],
        candidates=["try_out"],
        job=["Background"],
        reference=["widened"],
        signatures=["matched", "verify_signatures"],
    )
