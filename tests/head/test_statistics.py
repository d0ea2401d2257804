"""The statistics of a row's parts merge into those of the whole row."""

from itertools import accumulate

import torch
from hypothesis import given
from hypothesis import strategies as st

from thunder_lossfuse._core.formulas import merge_row_stats
from thunder_lossfuse._core.query import STUDENT, TEACHER, UNSCALED, Query, Readout, Scaling, Statistic
from thunder_lossfuse._head.after_gemm import row_stats_in_torch

STATISTICS = (
    *(Statistic(name) for name in ("logsumexp", "argmax", "log_prob_sum")),
    *(Statistic(name, label=0) for name in ("logit", "log_prob")),
    Statistic("cross_entropy", q=STUDENT),
    *(Statistic(name, TEACHER, STUDENT) for name in ("cross_entropy", "divergence", "kl_div")),
)


@given(
    st.lists(st.integers(1, 9), min_size=1, max_size=4),
    st.sampled_from([UNSCALED, Scaling(0.3, 5.0)]),
    st.integers(0, 99),
)
def test_merged_parts_give_the_whole_rows_values(sizes, scaling, seed):
    torch.manual_seed(seed)
    (student, teacher), labels = 4 * torch.randn(2, 6, sum(sizes), dtype=torch.float64), torch.randint(sum(sizes), (6,))
    query = Query(STATISTICS, torch.float64, (scaling, UNSCALED, UNSCALED))
    parts = zip(student.split(sizes, 1), teacher.split(sizes, 1), accumulate([0, *sizes]), strict=False)
    stacked = torch.stack([row_stats_in_torch(Readout(query, z, t, (labels - start,))) for z, t, start in parts])

    z = student if scaling.cap is None else 5 * (0.3 * student).tanh()
    log_p, log_t, at = z.log_softmax(1), teacher.log_softmax(1), (range(6), labels)
    divergence = (log_t.exp() * (log_t - log_p)).sum(1)
    entropies = [-(weights.exp() * log_p).sum(1) for weights in (log_p, log_t)]
    expected = z.logsumexp(1), z.argmax(1), log_p.sum(1), z[at], log_p[at], *entropies, divergence, divergence
    bounds = torch.tensor([0, *accumulate(sizes)])
    torch.testing.assert_close(query.results(merge_row_stats(query, stacked, [labels], bounds)), expected)
