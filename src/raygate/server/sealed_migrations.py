"""The steps of migrations that change encrypted values. They run at each start, once the key has been read."""

from raygate.domain.jobs.tokens import TOKEN_VARIABLE, new_app_token
from raygate.features.apps import store as apps
from raygate.services.authentication.access import digest_of
from raygate.services.vault import Vault
from raygate.store.db.database import Tx


def upgrade(tx: Tx, vault: Vault) -> None:
    """Give a token to each app that was deployed under format 1."""
    for version_id, sealed in apps.without_token(tx).items():
        content = vault.open(sealed)
        content["secrets"][TOKEN_VARIABLE] = token = new_app_token()
        apps.change_version(tx, version_id, sealed=vault.seal(content), token_digest=digest_of(token))
