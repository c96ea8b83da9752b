from tests.builder.conftest import out, small_tasks

__all__ = ["out", "small_tasks"]
