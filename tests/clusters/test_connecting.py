"""Proxies, certificates and PgBouncer, each a real one on loopback."""

import contextlib
import os
import re
import shutil
import socket
import ssl
import subprocess
import tempfile
from pathlib import Path

import pytest
import trustme

from stallwatch._core import wire
from stallwatch._core.connecting import SettingError, way_to
from support.agents import agent, hello, step_table
from support.basics import BIN, clean_environment, free_port, system_program, wait_for
from support.postgres import Postgres
from support.slack import Receiver, SlackReceiver
from support.teams import visit

HERE = "127.1"  # loopback to the resolver, and a mere name to the choice of a proxy
STEPS = "import stallwatch\nfor _ in range(3): stallwatch.step()"


@pytest.fixture(autouse=True)
def _no_proxies(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.mark.parametrize(
    ("no_proxy", "host", "is_direct"),
    [
        ("10.0.0.0/8", "10.1.2.3", True),
        ("10.0.0.0/8", "11.1.2.3", False),
        ("10.1.2.3/8", "10.9.9.9", True),
        ("fd00::/8", "[fd12::1]", True),
        ("[fd00::]/8", "[fd12::1]", True),
        ("fd00::/8,10.0.0.0/8", "monitor.example.com", False),
        ("fd12::1", "[fd12::1]", True),
        ("[fd12::1]:7878", "[fd12::1]", True),
        ("a.test, .Example.com", "monitor.example.com", True),
        ("a.test *.example.com", "monitor.example.com", True),
        ("example.com", "notexample.com", False),
        ("example.com:7878", "example.com", True),
        ("example.com:80", "example.com", False),
        ("*", "anything", True),
        (",,/,[", "example.com", False),
        ("", "localhost", True),
    ],
)
def test_no_proxy_takes_names_addresses_and_ranges(monkeypatch, no_proxy, host, is_direct):
    monkeypatch.setenv("HTTP_PROXY", "proxy.test:3128")
    monkeypatch.setenv("NO_PROXY", no_proxy)
    expected = None if is_direct else "http://proxy.test:3128"
    assert way_to(f"http://{host}:7878", "json").proxy == expected


@pytest.mark.parametrize(
    "proxy",
    ["ftp://me:hunter2@p", "http://me:hun/ter2@p", "http://me:12#hunter2@p", "http://hunter2@p"],
)
def test_a_bad_proxy_is_named_by_its_variable_alone(monkeypatch, proxy):
    monkeypatch.setenv("https_proxy", proxy)
    with pytest.raises(SettingError, match=r"^https_proxy is not like") as error:
        way_to("https://example.com", "json")
    assert "ter2" not in str(error.value)


@contextlib.contextmanager
def listening(command, port, **options):
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, **options)

    def is_up():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    try:
        wait_for(is_up)
        yield
    finally:
        process.kill()
        process.wait()


@pytest.fixture
def proxy(tmp_path):
    """Its host and port. It asks for me:hunter2, and logs to proxy.log."""
    port, settings = free_port(), tmp_path / "proxy.conf"
    settings.write_text(
        f'Port {port}\nListen 127.0.0.1\nBasicAuth me hunter2\nLogFile "{tmp_path}/proxy.log"\n'
    )
    program = system_program("tinyproxy", package="tinyproxy-bin")
    with listening([program, "-d", "-c", settings], port):
        yield f"127.0.0.1:{port}"


def stallwatch(*words, **variables):
    environment = clean_environment("/nonexistent", **variables)
    done = subprocess.run([BIN / "stallwatch", *words], env=environment, capture_output=True)
    return done.returncode, " ".join((done.stdout + done.stderr).decode().split())


def by_every_way(new_job, url, token, hook, **variables):
    """What a job, `status` and an alert each have to say."""
    reaching = {"STALLWATCH_SERVER": url, "STALLWATCH_TOKEN": token, **variables}
    job = new_job().write(STEPS).start(**reaching).wait()
    alert = stallwatch("alert-test", STALLWATCH_SLACK_WEBHOOK=hook, **variables)
    return job.stderr, stallwatch("status", **reaching), alert


@pytest.fixture
def team(new_server):
    server = new_server("--auth")
    [server.token] = re.findall(r"sw_\S+", server.log)
    return server


def test_all_three_go_through_a_proxy_or_around_it(new_job, team, proxy, tmp_path, cleanup):
    url = team.url.replace("127.0.0.1", HERE)
    for variables in [
        {"http_proxy": f"http://me:hunter2@{proxy}", "no_proxy": "fd00::/8"},
        {"HTTP_PROXY": f"127.0.0.1:{free_port()}", "NO_PROXY": f"::/0,10.0.0.0/8,{HERE}"},
    ]:
        slack = cleanup(SlackReceiver())
        hook = slack.url.replace("127.0.0.1", HERE)
        job, status, alert = by_every_way(new_job, url, team.token, hook, **variables)
        assert "cannot" not in job
        assert (status[0], alert[0], len(slack.messages)) == (0, 0, 1), (status, alert)
        assert "FINISHED" in status[1] or "RUNNING" in status[1]
    requests = re.findall(r"Request .*: (\w+) ", (tmp_path / "proxy.log").read_text())
    assert {"CONNECT", "GET", "POST"} <= set(requests)


def test_all_three_use_socks_once_its_libraries_are_there(new_job, team, slack, tmp_path):
    install = [BIN / "uv", "pip", "install", "-q", "--python", BIN / "python", "--target", tmp_path]
    subprocess.run([*install, "python-socks", "socksio"], check=True)
    port, program = free_port(), system_program("microsocks", package="microsocks")
    url, hook = (each.url.replace("127.0.0.1", HERE) for each in (team, slack))
    socks = {"ALL_PROXY": f"socks5h://me:hunter2@127.0.0.1:{port}", "PYTHONPATH": tmp_path}
    job, status, alert = by_every_way(new_job, url, team.token, hook, **socks)
    for said in (job, status[1], alert[1]):
        assert f"cannot reach the proxy 127.0.0.1:{port} in ALL_PROXY: connection refused" in said
    command = [program, "-i", "127.0.0.1", "-p", str(port), "-u", "me", "-P", "hunter2"]
    with listening(command, port):
        job, status, alert = by_every_way(new_job, url, team.token, hook, **socks)
    assert ("cannot" in job, status[0], alert[0], len(slack.messages)) == (False, 0, 0, 1)


@pytest.mark.parametrize(
    ("setting", "obstacle"),
    [
        (
            "http://me:hunter2@{dead}",
            "cannot reach the proxy {dead} in ALL_PROXY: connection refused",
        ),
        ("http://me:hunter3@{proxy}", "the proxy {proxy} in ALL_PROXY wants another user name"),
        ("http://me:hunter2@{proxy}", "the proxy {proxy} in ALL_PROXY could not or would not"),
        ("socks5://me:hunter2@{dead}", "the proxy {dead} in ALL_PROXY, which is SOCKS and needs"),
        ("gopher://me:hunter2@{dead}", "ALL_PROXY is not like http://user:password@host:port"),
    ],
)
def test_all_three_name_the_proxy_and_never_its_password(new_job, proxy, setting, obstacle):
    places = {"proxy": proxy, "dead": f"127.0.0.1:{free_port()}"}
    nobody = f"http://{HERE}:{free_port()}"
    job, status, alert = by_every_way(
        new_job, nobody, "sw_x", f"{nobody}/secret", ALL_PROXY=setting.format(**places)
    )
    for said in (job, status[1], alert[1]):
        assert obstacle.format(**places) in said
        assert not re.search("hunter|secret|Traceback", said)


@pytest.fixture
def authority(tmp_path):
    issuer = trustme.CA()
    issuer.cert_pem.write_to_path(tmp_path / "ca.pem")
    issued = issuer.issue_cert("localhost", "127.0.0.1")
    issued.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
    issued.private_key_pem.write_to_path(tmp_path / "key.pem")
    return issued


def test_alerts_trust_the_systems_authorities_and_name_a_certificate(authority, tmp_path, cleanup):
    slack = cleanup(Receiver())  # without Slack's limit on the rate
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.configure_cert(context)
    slack.serve_tls(context)
    hook = {"STALLWATCH_SLACK_WEBHOOK": slack.url}
    code, said = stallwatch("alert-test", **hook)
    assert code == 1
    assert "its certificate is not trusted: unable to get local issuer certificate" in said
    # OpenSSL's store is a file and a folder, and httpx alone reads no more than the file.
    (store := tmp_path / "store").mkdir()
    shutil.copy(tmp_path / "ca.pem", store)
    subprocess.run([system_program("openssl", package="openssl"), "rehash", store], check=True)
    trustme.CA().cert_pem.write_to_path(tmp_path / "other.pem")
    system = {"SSL_CERT_DIR": store, "SSL_CERT_FILE": tmp_path / "other.pem"}
    for trust in (system, {"STALLWATCH_CA_FILE": tmp_path / "ca.pem"}):
        assert stallwatch("alert-test", **hook, **trust)[0] == 0


def test_the_server_speaks_tls_by_itself(authority, tmp_path, new_job, browser):
    port, trust = free_port(), {"STALLWATCH_CA_FILE": tmp_path / "ca.pem"}
    url = f"https://localhost:{port}"
    flags = ["--tls-cert", tmp_path / "cert.pem", "--tls-key", tmp_path / "key.pem"]
    server = new_job().start(
        "stallwatch", "serve", "--port", str(port), "--public-url", url, *flags, monitored=False
    )
    token = server.until(lambda: re.search(r"sw_\S+", server.stdout))[0]
    # On the server's own machine, a job that names none finds it under the certificate's name.
    local = {"STALLWATCH_HOME": server.folder / "home", "STALLWATCH_TOKEN": token, **trust}
    job = new_job().write(STEPS).start(**local).wait()
    with visit(browser, re.search(rf"{url}/runs/\w+", job.stderr)[0], token) as page:
        page.get_by_text("Finished").first.wait_for()
        assert [cookie["secure"] for cookie in page.context.cookies()] == [True]
    for address, obstacle in [
        (url, "certificate is not trusted"),
        (f"localhost:{port}", "https://"),
    ]:
        assert obstacle in new_job().write(STEPS).start(STALLWATCH_SERVER=address).wait().stderr
    assert "Traceback" not in server.stderr


def test_tls_to_a_plain_server_is_named(server):
    _, said = stallwatch("status", "--server", server.url.replace("http", "https"))
    assert "it does not speak TLS" in said


@pytest.mark.parametrize(
    ("cert", "key", "message"),
    [
        ("absent.pem", "key.pem", "absent.pem: No such file"),
        ("ca.pem", "key.pem", "is not the key of the first certificate"),
        ("key.pem", "cert.pem", "must be a certificate and its key in PEM format"),
        (None, "key.pem", "--tls-key needs --tls-cert"),
    ],
)
def test_a_wrong_certificate_gets_one_line(authority, tmp_path, cert, key, message):
    flags = [*(["--tls-cert", tmp_path / cert] if cert else []), "--tls-key", tmp_path / key]
    code, said = stallwatch("serve", "--port", "0", *flags)
    assert (code, message in said, "Traceback" in said) == (2, True, False)


def test_the_server_works_behind_pgbouncer_in_transaction_mode(new_server, cleanup):
    program = system_program("pgbouncer", "/usr/sbin/pgbouncer", package="pgbouncer")
    behind, port = re.search(r":(\d+)/", cleanup(Postgres()).empty_database())[1], free_port()
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)  # it refuses to run as root
        Path(folder, "ini").write_text(
            f"[databases]\npostgres = host=127.0.0.1 port={behind} user=test\n[pgbouncer]\n"
            f"listen_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\nauth_type = any\n"
            "pool_mode = transaction\nserver_round_robin = 1\ndefault_pool_size = 4\n"
        )
        user = {"user": "nobody"} if os.geteuid() == 0 else {}
        with listening([program, "-q", f"{folder}/ini"], port, **user):
            server = new_server("--db", f"postgresql://test@127.0.0.1:{port}/postgres")
            with agent(server, hello("pooled")) as rank:
                for step in range(1, 21):
                    assert rank.ask(wire.Batch(step, step, [step_table(0, [step])])).seq == step
                    assert len(server.steps("pooled")) == step
            assert "ERROR" not in server.log
            server.kill()
