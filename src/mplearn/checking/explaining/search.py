"""After a failure, look for the first finding's cause and submodule, and mark the wrong tokens."""

from __future__ import annotations

import contextlib
from dataclasses import replace

from mplearn.checking.explaining.first_divergence import first_departure
from mplearn.checking.explaining.fused import fused_matrix
from mplearn.checking.explaining.initialisation import fresh_shards
from mplearn.checking.explaining.labels import labels_after_split
from mplearn.checking.explaining.meshes import (
    different_batches,
    renumbered_layers,
    unsynchronised_stage,
)
from mplearn.checking.explaining.ring import ring_backward
from mplearn.checking.explaining.sequence import (
    each_piece_alone,
    pattern_of_tokens,
    positions_after_split,
)
from mplearn.checking.explaining.sequence_shards import declared_cut, token_map
from mplearn.checking.explaining.ties import tie_across_ranks
from mplearn.checking.explaining.unsummed import (
    unsummed_input_gradient,
    unsummed_parameter_gradient,
)
from mplearn.checking.explaining.vocabulary import local_statistic
from mplearn.checking.explaining.weighting import reweighted_loss, scaled_loss
from mplearn.checking.judging.evidence import Evidence
from mplearn.checking.report import Finding

# The narrower comes first where two may fit: pieces run alone also restart their positions.
_CAUSES = (
    different_batches,
    local_statistic,
    fused_matrix,
    tie_across_ranks,
    unsynchronised_stage,
    unsummed_input_gradient,
    unsummed_parameter_gradient,
    ring_backward,
    scaled_loss,
    reweighted_loss,
    labels_after_split,
    positions_after_split,
    each_piece_alone,
    pattern_of_tokens,
)


def diagnosed(evidence: Evidence, findings: list[Finding]) -> list[Finding]:
    if not findings:
        return findings
    if evidence.ownership.findings:
        return renumbered_layers(evidence, fresh_shards(evidence, findings))
    lead, *others = findings
    if lead.tensor in evidence.comparisons and lead.kind != "repeated_term":
        lead = _with_its_cause(evidence, lead)
    with contextlib.suppress(RuntimeError):  # some references refuse hooks
        lead = replace(lead, departure=first_departure(evidence, lead))
    if not (cut := declared_cut(evidence)):
        return [lead, *others]
    return [
        replace(f, tokens=f.tokens or token_map(evidence, f.tensor, cut))
        if f.kind != "missing_gradient"
        else f
        for f in (lead, *others)
    ]


def _with_its_cause(evidence: Evidence, lead: Finding) -> Finding:
    for cause in _CAUSES:
        # Some references refuse a second backward, for one. The finding then stands as it is.
        with contextlib.suppress(RuntimeError):
            if found := cause(evidence, lead):
                return found
    return lead
