import pytest

from moeray.errors import StartupError, Unauthenticated
from router_service.service.access import Access, secure_settings
from router_service.settings import Settings, load_settings


def test_flags_beat_the_file_which_beats_the_environment(tmp_path, monkeypatch):
    for name in "EXPERT_ACTORS", "MAX_RUNNING", "MAX_WAITING":
        monkeypatch.setenv(f"MOERAY_{name}", "1")
    (tmp_path / "c.yaml").write_text("expert-actors: 2\nmax_running: 2\n")
    settings = load_settings({"expert_actors": 3}, tmp_path / "c.yaml")
    assert (settings.expert_actors, settings.max_running, settings.max_waiting) == (3, 2, 1)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_like_a_clean_one(tmp_path, encoding):
    path = tmp_path / "c.yaml"
    path.write_text("\n# ports\nhttp_port: 81\n\nmodel: é\n", encoding, newline="\r\n")
    assert load_settings({}, path) == load_settings({"http_port": 81, "model": "é"})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("expert_actor: 2", "does not exist: 'expert_actor'"),
        ("expert_actors: 0", "expert_actors: .* greater than or equal to 1"),
        ("dtype: int8", "dtype: .*'bfloat16' or 'float32'"),
        ("grpc_port: 8000", "ports must differ"),
        ("host: [", "not valid YAML"),
        ("api_key: s3cret é", "api_key: .*printable ASCII"),
        ("api_key: ''", "api_key: it is given, but empty"),
        ("admin_key:", "admin_key: it is given, but empty"),
        ('api_key: "s3cret', "not valid YAML, at line 1"),
        ("{api_key: s3cret, admin_key: s3cret}", "must differ from api_key"),
        ("- host", "must hold lines"),
    ],
)
def test_a_bad_file_names_its_fault(tmp_path, content, message):
    (tmp_path / "c.yaml").write_text(content)
    with pytest.raises(StartupError, match=message) as refusal:
        load_settings({}, tmp_path / "c.yaml")
    assert "s3cret" not in str(refusal.value)


def test_nothing_opens_to_the_network_by_omission():
    with pytest.raises(StartupError, match="Set --api-key"):
        secure_settings(Settings(admin_key="b"), "0.0.0.0")
    assert secure_settings(Settings(), "::1").admin_key is None
    for flags, address in ({"allow_open_access": True}, "0.0.0.0"), ({"api_key": "a"}, "127.0.0.1"):
        with pytest.raises(Unauthenticated, match="--admin-key"):
            Access(secure_settings(Settings(**flags), address)).check_admin("Bearer a")


def test_an_empty_key_variable_does_not_leave_the_server_open(monkeypatch):
    monkeypatch.setenv("MOERAY_API_KEY", "")
    with pytest.raises(StartupError, match="api_key: it is given, but empty"):
        load_settings({})
