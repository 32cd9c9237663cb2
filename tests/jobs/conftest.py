import pytest
from support.job_workspace import JobWorkspace


@pytest.fixture
def workspace(tmp_path):
    return JobWorkspace(tmp_path)
