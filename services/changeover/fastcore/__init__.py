"""The compiled core: resident structures, updated by changes and asked once per batch.

None is thread-safe. Each belongs to one service's event loop.
"""

from changeover.fastcore.offer_book import OfferBook
from changeover.fastcore.task_table import TaskFacts, TaskTable
from changeover.fastcore.values import (
    NEVER,
    Category,
    Demand,
    Flag,
    Occupancy,
    Outcome,
    Rule,
    Spot,
    Survey,
    Tally,
)

__all__ = [
    "NEVER",
    "Category",
    "Demand",
    "Flag",
    "Occupancy",
    "OfferBook",
    "Outcome",
    "Rule",
    "Spot",
    "Survey",
    "Tally",
    "TaskFacts",
    "TaskTable",
]
