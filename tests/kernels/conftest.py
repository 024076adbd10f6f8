import pytest


@pytest.fixture(autouse=True)
def _on_every_target_between_guard_pages(target, guard_pages):
    pass
