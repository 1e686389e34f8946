import hypothesis
import pytest

pytest.register_assert_rewrite("tests.support")
hypothesis.settings.register_profile("fnx", derandomize=True, deadline=None, max_examples=40)
hypothesis.settings.load_profile("fnx")
