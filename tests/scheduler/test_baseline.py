from benchmarks.kueue_baseline import CLASSES, KUEUE_USAGE, replay


def test_a_small_cohort_under_kueues_baseline_load_stays_within_its_bounds():
    result = replay(cohorts=1, queues_per_cohort=2)
    assert KUEUE_USAGE <= result.usage <= 1
    assert all(result.mean_waits[kind.name] <= kind.kueue_wait for kind in CLASSES)
