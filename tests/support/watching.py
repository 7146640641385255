from raygate.domain.quantities import parse_duration
from tests.support.waiting import PATIENCE


def outlast(gateway, patience):
    """Return once the gateway would have stopped an unwatched job of this patience, by seeing it stop a later one."""
    longer = parse_duration(patience) + 0.5
    witness = gateway.client(gateway.token_for("witness")).submit("sleep 600", stop_if_unwatched=longer)
    assert gateway.client().job(witness.id).wait(PATIENCE).cause == "client_gone"
