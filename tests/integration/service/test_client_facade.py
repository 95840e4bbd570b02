"""The components behind `Client` honour a subclass's overrides."""

import pytest

import mefa
from tests.support.data import make_customers


class RegistrationError(Exception):
    pass


class RejectingClient(mefa.Client):
    def register(self, members, **options):
        raise RegistrationError(options["name"])


def test_external_data_is_stored_by_the_overriding_register(server):
    with RejectingClient(server.address, token=server.create_tenant_token()) as client:
        dataset = client.seal(make_customers(200, 0), label="plan")
        with pytest.raises(RegistrationError, match="external data"):
            client.fingerprint(dataset, method="paper", external=make_customers(200, 1))
