from .comparing import compare as compare
from .judging.budgets import Budget as Budget
from .layouts import Indexed as Indexed
from .layouts import OnRank as OnRank
from .report import Case as Case
from .report import Finding as Finding
from .report import Report as Report
