"""Who gets a page, and what the UI says when the telemetry service fails it."""

import logging
import ssl

import pytest
import trustme

from rolltap.serving.auth.access import Access
from rolltap.serving.process.startup import StartupError
from rolltap.web import guard, login
from rolltap.web.routes import ROUTES
from tests.support.services import one_line_error, process, run_command
from tests.support.valkey import free_port
from tests.web.visitor import Page, Visitor, visiting

TOKENS = Access("client-secret", "admin-secret")
PAGES = [route.path for route in ROUTES if getattr(route, "method", "") == "GET" and route.path != "/health"]


def sign_in(ui, token, destination="/", **headers):
    return ui.post("/login", data={"token": token, "destination": destination}, headers=headers)


@pytest.fixture(scope="module")
def _locked(telemetry):
    with visiting(telemetry, access=TOKENS) as visitor:
        yield visitor


@pytest.fixture
def locked(_locked):
    _locked.cookies.clear()
    return _locked


def test_every_page_needs_a_token(locked, made, caplog):
    caplog.set_level(logging.DEBUG, "rolltap")
    assert len(PAGES) == 10
    assert [sign_in(locked, token).status_code for token in ("", "wrong-secret", "client-secret\u00e9")] == [401] * 3
    assert {locked.get(path).status_code for path in PAGES} == {401}
    assert {locked.get(path).status_code for path in ("/health", "/assets/app.css")} == {200}

    form = locked.page("/search", 401, q=f"stray {made.tag}")
    signed = sign_in(locked, "client-secret", form.root.find(".//input[@name='destination']").get("value"))
    assert locked.page(signed.headers["Location"]).texts("mark") == [f"stray {made.tag}"]
    assert all(words in signed.headers["Set-Cookie"] for words in ("HttpOnly", "SameSite=Lax"))
    assert "secret" not in str(signed.headers) + caplog.text
    locked.post("/logout")
    assert locked.get("/").status_code == 401


def test_a_cookie_outlives_a_restart_but_not_its_time_or_its_token(locked, telemetry, monkeypatch):
    sign_in(locked, "admin-secret")
    [(name, value)] = locked.cookies.items()

    def status(ui, cookie):
        return ui.get("/run", headers={"Cookie": f"{name}={cookie}"}).status_code

    with visiting(telemetry, access=TOKENS) as same, visiting(telemetry, access=Access("new", "admin-secret")) as other:
        assert [status(same, value), status(same, "9" + value), status(same, "1.x"), status(other, value)] == [
            200,
            401,
            401,
            401,
        ]
        monkeypatch.setattr(login, "SIGNED_IN_SECONDS", -1)
        assert status(same, sign_in(same, "admin-secret").headers["Set-Cookie"].split(";")[0].partition("=")[2]) == 401


@pytest.mark.parametrize("destination", ["//other.example", "/\\other.example", "https://other.example", "/?a\r\nB: c"])
def test_signing_in_leads_only_to_the_ui(locked, destination):
    assert sign_in(locked, "client-secret", destination).headers["Location"] == "/"


def test_a_bad_form_is_refused(locked):
    assert sign_in(locked, "x" * 70_000).status_code == 413
    assert locked.post("/login", json={"token": "client-secret"}).status_code == 415
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    assert locked.post("/login", content=b"token=\xff", headers=form).status_code == 400


def test_other_sites_may_only_link_to_a_page(ui, locked):
    def status(visitor, **headers):
        return visitor.get(
            "/run", headers={name.replace("_", "-"): value for name, value in headers.items()}
        ).status_code

    assert [status(ui, Host=host) for host in ("rebound.example", "localhost:1", "[::1]:1")] == [403, 200, 200]
    assert status(locked, Host="ui.example") == 401
    assert status(ui, Sec_Fetch_Site="cross-site", Sec_Fetch_Dest="document") == 200
    assert status(ui, Sec_Fetch_Site="same-site", Sec_Fetch_Dest="image") == 403
    assert sign_in(locked, "client-secret", Origin="http://other.example").status_code == 403
    assert sign_in(locked, "client-secret", Origin=locked.url).status_code == 303
    headers = ui.get("/run").headers
    assert "default-src 'none'" in headers["Content-Security-Policy"] and headers["Cache-Control"] == "no-store"


def test_only_loopback_is_served_without_a_token(telemetry):
    with pytest.raises(StartupError, match="set ROLLTAP_TOKEN"), visiting(telemetry, host="192.0.2.1"):
        pass


def test_a_busy_ui_and_an_absent_store_say_so(ui, monkeypatch):
    with visiting(f"127.0.0.1:{free_port()}") as lonely:
        assert "rolltap telemetry" in lonely.problem("/", 503)
        assert "does not answer" in lonely.get("/curves.json").json()["title"]
    monkeypatch.setattr(guard, "MAX_PAGES_AT_ONCE", 0)
    assert "busy" in ui.problem("/", 503)


@pytest.mark.slow
def test_the_ui_lends_neither_a_token_nor_its_certificate(tmp_path, monkeypatch):
    authority, pem, ca = trustme.CA(), tmp_path / "service.pem", tmp_path / "ca.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    authority.cert_pem.write_to_path(ca)
    monkeypatch.setenv("ROLLTAP_TOKEN", "secret")
    with process("telemetry", "--data-dir", tmp_path, "--tls-cert", pem, "--tls-client-ca", ca) as store:
        trust = ssl.create_default_context(cafile=ca)
        with visiting(store.address, trust, access=Access("secret", tls_cert=pem, tls_ca=ca)) as ui:
            assert "Secure" in sign_in(ui, "secret").headers["Set-Cookie"]
            assert "store.annotate" in ui.problem("/", 200)
        with visiting(store.address, trust, access=Access(tls_cert=pem, tls_ca=ca)) as ui:
            assert "does not answer" in ui.problem("/", 503)
        trust.load_cert_chain(pem)
        with visiting(store.address, trust, access=Access(tls_cert=pem, tls_ca=ca, tls_client_ca=ca)) as ui:
            assert "ROLLTAP_ADMIN_TOKEN" in ui.problem("/", 502)


@pytest.mark.slow
def test_the_command_opens_a_folder_and_leaves_it_free(tmp_path):
    assert "holds no telemetry" in one_line_error(run_command("ui", "--port", 0, "--data-dir", tmp_path))
    with process("telemetry", "--data-dir", tmp_path):
        assert run_command("ui", "--port", 0, "--data-dir", tmp_path).returncode == 1
    for _ in range(2):
        with process("ui", "--data-dir", tmp_path) as child, Visitor(trust_env=False, timeout=120) as ui:
            assert Page(ui.get(f"http://{child.address}/").text).texts("h1") == ["No rollouts yet"]
        assert child.process.returncode == 0
