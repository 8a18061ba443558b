import pytest

from sb3_trust.demos import load_demonstrations


@pytest.fixture
def load(tmp_path):
    def load_text(text, encoding="utf-8", **kwargs):
        (tmp_path / "log.csv").write_bytes(text.encode(encoding))
        return load_demonstrations(tmp_path / "log.csv", **kwargs)

    return load_text
