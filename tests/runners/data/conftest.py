from ..report.conftest import report  # noqa: F401
