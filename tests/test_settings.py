"""Where settings and targets come from, and what is said of wrong ones."""

import pytest

import autotune
from autotune.manifests import settings, targets, units
from autotune.manifests.errors import UsageError

TOML = """\
topn = 5  # cinq résultats
store = "résultats réglés"

[targets."modèle"]
function = "mon modèle.py:forward"
args = ["f32[B,4]", 0.5, true]
dims = { B = 8 }
budget = "2m"
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("AUTOTUNE_STORE")
    yield
    autotune.config.reset()


def test_keyword_then_config_then_environment_then_file(tmp_path, monkeypatch):
    assert settings.current().topn == 3
    (tmp_path / "pyproject.toml").write_text("[tool.autotune]\ntopn = 4")
    assert settings.current().topn == 4
    (tmp_path / "autotune.toml").write_text("topn = 5")
    assert settings.current().topn == 5
    monkeypatch.setenv("AUTOTUNE_TOPN", "6")
    assert autotune.config.topn == 6
    autotune.config.topn = 7
    assert settings.current(topn=None).topn == 7
    assert settings.current(topn=8).topn == 8
    autotune.config.topn = None
    assert autotune.config.topn == 6


@pytest.mark.parametrize("marker", [".autotune", "autotune.toml", "pyproject.toml"])
def test_the_store_is_in_the_project_s_root(tmp_path, monkeypatch, marker):
    (deep := tmp_path / "a" / "b").mkdir(parents=True)
    (tmp_path / marker).mkdir() if marker == ".autotune" else (tmp_path / marker).touch()
    monkeypatch.chdir(deep)
    assert settings.current().store == tmp_path / ".autotune"
    assert settings.current(store="here").store == deep / "here"


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_the_file_as_people_save_it(tmp_path, monkeypatch, mark, newline):
    (tmp_path / "autotune.toml").write_text(mark + TOML, encoding="utf-8", newline=newline)
    (tmp_path / "sub").mkdir()
    monkeypatch.chdir(tmp_path / "sub")
    assert (settings.current().topn, settings.current().store) == (5, tmp_path / "résultats réglés")
    target = targets.Target(
        function="mon modèle.py:forward", args=["f32[B,4]", "0.5", "True"], dims={"B": [8]}
    )
    assert targets.configured() == {"modèle": ("modèle", target, tmp_path, {"budget": "2m"})}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"top_n = 3", "unknown setting 'top_n'. Did you mean 'topn'"),
        (b"[target.f]", "Did you mean 'targets'"),
        (b"mode = 'lasy'", "mode should be 'lazy', 'async', 'strict' or 'off', not 'lasy'"),
        (b"topn = 2000", "topn should be less than or equal to 1024"),
        (b"max_workspace = 'lots'", "not a size"),
        (b"budget = nan", "budget should be a finite number"),
        (b"trust = 'alice'", "unknown setting 'trust'"),
        (b"topn = ", "not valid TOML"),
        ("topn = 3".encode("utf-16"), "save it as UTF-8"),
        (b"#" * 2**21, "limit of 1 MiB"),
        (b"targets = 3", "a table of its own"),
        (b"[targets.f]\nargs = []", "target f: function is missing"),
        (b"[targets.f]\nfuncton = 'a:b'", "Did you mean 'function'"),
        (b"[targets.f]\nfunction = 'a:b'\nmode = 'off'", "move it above"),
        (b"[targets.f]\nfunction = 'a:b'\ninputs = 'a:c'\nargs = [1]", "not both"),
        (b"[targets.f]\nfunction = 'a:b'\ndims = { B = [1.5] }", "dims.B.0 should be a valid integer"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_wrong_file_is_named_with_its_mistake(tmp_path, content, message):
    (tmp_path / "autotune.toml").write_bytes(content)
    with pytest.raises(UsageError, match=f"autotune.toml.*{message}"):
        settings.current()
        targets.configured()


def test_a_wrong_variable_or_attribute_is_named(monkeypatch):
    with pytest.raises(UsageError, match=r"autotune\.config: .* Did you mean 'on_miss'"):
        autotune.config.onmiss = "error"
    assert autotune.config.on_miss == "model"
    monkeypatch.setenv("AUTOTUNE_ALWAYS_COMPILE_ON_CACHE_MISS", "maybe")
    with pytest.raises(UsageError, match=r"AUTOTUNE_ALWAYS_COMPILE_ON_CACHE_MISS: .* not 'maybe'"):
        settings.current()


def test_units():
    assert list(map(units.parse_size, ["0", "64M", "1.5 kib", "1GB"])) == [0, 64 << 20, 1536, 10**9]
    assert list(map(units.parse_duration, ["2.5", "90s", "30d"])) == [2.5, 90, 30 * 86400]
    assert list(map(units.format_time, [0.5, 99.96, 999.6, 12345])) == [
        "0.50 us",
        "100 us",
        "1.00 ms",
        "12.3 ms",
    ]
