from tests.stack.conftest import dass  # noqa: F401
