from benchmarks.kueue_baseline import replay


def test_under_kueues_baseline_load_priorities_hold_and_little_quota_is_wasted():
    """The replay has no chance in it, so the bounds are close: Kueue's own would let almost any scheduler pass."""
    result = replay(cohorts=1, queues_per_cohort=2)
    waits = result.mean_waits
    assert waits["large"] == 0  # Each finds its queue's last one ended, and preempts whatever else is there.
    assert waits["medium"] < 42 < waits["small"] < 56
    assert 0.86 < result.usage <= 1
    assert result.evictions <= 400
