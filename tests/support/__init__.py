"""Shared code of the end-to-end suites: a lab, a daemon, and a peer that exchanges raw MADs."""
import pytest

pytest.register_assert_rewrite("support.conformance")
