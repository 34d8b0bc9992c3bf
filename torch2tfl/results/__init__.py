"""Results as plain records, which give their own text and JSON. `report/` lays them out for a terminal or a page."""

from torch2tfl.results.answers import ChangedSample, TaskReport
from torch2tfl.results.candidates import Candidate, Selection, TryOut
from torch2tfl.results.formatting import progress_text, size_text, to_json
from torch2tfl.results.outcome import Outcome, QuantizedSpec, SignatureSpec, TensorSpec, cost_of_speed
from torch2tfl.results.quantization import Kept, Summary
from torch2tfl.results.verdicts import Findings, Needs, Verdict, causes
from torch2tfl.results.verification import Divergence, Generation, LayerReport, Mismatch, OutputReport, Report, Status
from torch2tfl.results.ways import Way, Ways
