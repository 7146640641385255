import io
import zipfile

import pytest


class Team:
    """One member of one project, on the native API."""

    def __init__(self, gateway, project, role="member"):
        self.token = gateway.token_for(f"{project}-{role}", project, role)
        self.http, self.client = gateway.http(self.token), gateway.client(self.token)

    def upload(self, **sources):
        archive = io.BytesIO()
        with zipfile.ZipFile(archive, "w") as package:
            for module, source in sources.items():
                package.writestr(f"{module}.py", source)
        self.http.put("/v1/packages/code.zip", content=archive.getvalue()).raise_for_status()
        return "gcs://code.zip"

    def push(self, name, command="true", schema=None, **spec):
        body = {"spec": {"command": command} | spec, "arguments_schema": schema}
        return self.http.post(f"/v1/programs/{name}/versions", json=body)

    def run(self, name, arguments=None, params=None, **options):
        return self.http.post(f"/v1/programs/{name}/runs", params=params, json={"arguments": arguments} | options)

    def get(self, path, **params):
        return self.http.get(f"/v1/{path}", params=params).raise_for_status().json()


@pytest.fixture
def join():
    return Team
