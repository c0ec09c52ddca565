import pytest

from rolltap.cli import extras


@pytest.mark.parametrize("extra", ["router", "worker", "vllm", "sglang", "all"])
def test_an_install_without_llguidance_is_told_which_extra_to_install(extra, monkeypatch):
    monkeypatch.setattr(extras, "find_spec", lambda name: None if name == "llguidance" else object())
    with pytest.raises(extras.StartupError, match=rf"the '{extra}' extra \(missing: llguidance\)"):
        extras.check_extra(extra)
