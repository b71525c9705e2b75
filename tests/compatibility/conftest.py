from pathlib import Path

import pytest


@pytest.fixture(params=sorted(Path(__file__).parent.glob("release_*")), ids=lambda folder: folder.name)
def release(request):
    """Each folder that record.py has written."""
    return request.param
