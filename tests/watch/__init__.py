import pytest

pytest.register_assert_rewrite("tests.watch.twice")
