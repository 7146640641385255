"""Tokens, secrets and queues."""

from tests.support.waiting import until


def test_a_token_is_made_used_and_revoked(cli):
    made = cli("token create --user reader --role viewer --expires-in 30d")
    [token] = made.stdout.splitlines()
    cli("ls", RAYGATE_TOKEN=token)
    assert "member" in cli.error("run -d --no-working-dir true", 125, RAYGATE_TOKEN=token)
    [listed] = [each for each in cli.json("token ls") if each["user"] == "reader"]
    assert listed["expires_at"] and token not in cli("token ls").stdout
    cli(f"token revoke {listed['id']}")
    assert "raygate token create" in cli.error("ls", RAYGATE_TOKEN=token)
    assert cli.column("audit -n 2", "ACTION") == ["token.revoke", "token.create"]


def test_an_operator_makes_tokens_for_other_projects(cli, new_user, held):
    token = new_user("operator", "default")(f"token create --user guest --project {cli.project}").stdout.strip()
    assert held.client(token).me().project == cli.project


def test_an_expired_token_says_so_and_what_to_do(cli, held):
    token = cli("token create --user brief --expires-in 1s").stdout.strip()
    until(lambda: held.http(token).get("/v1/me").status_code == 401)
    error = cli.error("ls", RAYGATE_TOKEN=token)
    assert "expired" in error and "RAYGATE_TOKEN" in error and token not in error


def test_secrets(cli):
    assert "raygate secret set API_KEY < FILE" in cli.error("secret set API_KEY", stdin="")
    assert "base64" in cli.error("secret set API_KEY", stdin=b"\xff\xfe\x00")
    cli("secret set API_KEY", stdin="hidden-value\r\n")
    assert cli.column("secret ls", "NAME") == ["API_KEY"]
    assert "hidden-value" not in cli("secret ls --json").output
    cli("secret rm API_KEY")
    assert cli.json("secret ls") == []


def test_queues_are_held_drained_and_resumed_by_operators(cli, new_user):
    operator = new_user("operator", "default")
    for verb, mode in (("resume", "open"), ("drain", "drained"), ("hold", "held")):
        assert f"queue batch is {mode}" in operator(f"queue {verb} batch").stderr
    assert "operator" in cli.error("queue resume batch")
    mixed = operator.error("queue hold bach batch")
    assert "did you mean 'batch'?" in mixed and "queue batch is held" in mixed
    cli("run -d --queue batch true")
    [row] = [line.split() for line in cli("queue ls").stdout.splitlines() if line.startswith("batch")]
    assert row == ["batch", "held", "-", "1", "0", "default", "cpu", "0", "1", "0", "0"]
