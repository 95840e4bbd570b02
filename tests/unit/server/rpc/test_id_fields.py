"""The request fields in which the interceptor resolves names and prefixes."""

import re

from mefa_server.rpc.lookup import _get_id_fields
from tests.support.api import METHODS


def test_every_id_field_of_every_request_is_resolved():
    def check(message):
        named = {f.name for f in message.fields if re.fullmatch(r"(\w+_)?id", f.name)}
        assert named - {"request_id"} == dict(_get_id_fields(message)).keys(), message.name
        for field in message.fields:
            if field.message_type:
                check(field.message_type)

    for method in METHODS.values():
        check(method.input_type)
