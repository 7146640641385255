"""A local cluster stays on its machine, as strace and ss see it."""

import pytest

from tests.support.isolation import needs_isolation, watch

pytestmark = [pytest.mark.ray, pytest.mark.slow]

_TASKS = "import ray; print('sum', sum(ray.get([ray.remote(lambda: 21).remote() for _ in range(2)])))"


@needs_isolation
def test_a_local_cluster_contacts_nothing_outside_listens_on_loopback_and_leaves_no_process(tmp_path):
    (work := tmp_path / "work").mkdir()
    (work / "tasks.py").write_text(_TASKS)

    seen = watch("raygate run -- python tasks.py", work)

    assert "sum 42" in seen.stdout
    assert seen.contacted_outside == []
    assert len(seen.listeners) > 5
    assert seen.wide_listeners == []
    assert seen.left_running == []
