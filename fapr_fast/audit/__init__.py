"""Which cases a repair fixed, which it broke, and how sure that is."""

from fapr_fast.extras import require

require("pandas")
require("jinja2")

# ruff: noqa: E402
from fapr_fast.audit.change import outcomes, paired_change
from fapr_fast.audit.confidence import risk_coverage
from fapr_fast.audit.definition import ErrorRule, failure_modes
from fapr_fast.audit.edits import controlled_edit, fill_from_around
from fapr_fast.audit.evidence import Evidence, findings, grade_subgroups
from fapr_fast.audit.job import audit
from fapr_fast.audit.pathways import mask_stages, pathway, recovery
from fapr_fast.audit.rates import denominators, error_rate, hidden_strata
from fapr_fast.audit.review import draw_review, read_review
from fapr_fast.audit.sampling import draw_sample, review_probabilities, weighted_estimate
from fapr_fast.audit.scores import development_groups, score_cases
from fapr_fast.audit.severity import break_even, expected_loss, priorities

__all__ = [
    "ErrorRule",
    "Evidence",
    "audit",
    "break_even",
    "controlled_edit",
    "denominators",
    "development_groups",
    "draw_review",
    "draw_sample",
    "error_rate",
    "expected_loss",
    "failure_modes",
    "fill_from_around",
    "findings",
    "grade_subgroups",
    "hidden_strata",
    "mask_stages",
    "outcomes",
    "paired_change",
    "pathway",
    "priorities",
    "read_review",
    "recovery",
    "review_probabilities",
    "risk_coverage",
    "score_cases",
    "weighted_estimate",
]
