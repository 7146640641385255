"""Single sign-on with two replicas on PostgreSQL."""

from tests.support.provider import Provider, Visitor, log_in
from tests.support.stand_in import roomy
from tests.support.terminal import Terminal
from tests.support.waiting import until


def test_any_replica_takes_the_next_step_and_all_see_access_end(start_gateway, start_replica, stand_in, tmp_path):
    with Provider(tmp_path) as provider:
        sso = provider.settings(grants=[{"group": "staff"}], recheck="0.5s")
        first = start_gateway(roomy({"sso": sso}), storage="production", prepare=stand_in.prepare)
        second = start_replica(first)
        provider.register(first.url, second.url)
        names = {account: provider.put(account, "staff") for account in ("removed", "offboarded")}

        with Visitor(provider, first) as visitor:
            callback = visitor.up_to_the_callback("removed")
            cookies = {
                "Cookie": "; ".join(f"{name}={value}" for name, value in visitor.cookies.items() if "sso" in name)
            }
            assert names["removed"] in visitor.get(callback.replace(first.url, second.url)).text
            assert "was used already" in visitor.get(callback, headers=cookies).text

        tokens = {}
        for account in names:
            log_in(cli := Terminal(tmp_path / account), provider, second, account)
            tokens[account] = cli.json("env")["RAY_AUTH_TOKEN"]
        job = first.client(tokens["offboarded"]).submit("hold")

        def statuses(account):
            return {replica.http(tokens[account]).get("/v1/me").status_code for replica in (first, second)}

        # The provider replaces a refresh token at each use, and would refuse one that both replicas had used.
        refreshes = provider.change()["refreshes"]
        until(lambda: provider.change()["refreshes"] > refreshes + 4)
        assert statuses("removed") == statuses("offboarded") == {200}
        provider.remove("removed")
        second.client().offboard_user(names["offboarded"])
        until(lambda: statuses("removed") == statuses("offboarded") == {401})
        assert first.client().job(job.id).wait().state == "stopped"
