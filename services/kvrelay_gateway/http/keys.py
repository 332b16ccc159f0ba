"""API keys, and the labels that stand for them wherever a key must not be shown."""

import hmac
from collections.abc import Mapping
from typing import NamedTuple

from kvrelay.errors import StartupError
from kvrelay.options import GatewayOptions
from kvrelay_gateway.errors import ApiError


class Identity(NamedTuple):
    api_key: str | None = None
    label: str = ""
    tenant: str = ""  # whose share its requests count against


class Keys:
    def __init__(self, options: GatewayOptions) -> None:
        keys = options.api_key
        labels = options.api_key_label or [f"key-{at + 1}" for at in range(len(keys))]
        if len(labels) != len(keys):
            raise StartupError(f"--api-key-label has {len(labels)} labels for {len(keys)} keys")
        self._identities = {
            key: Identity(key, label, label if options.has_tenants else "")
            for key, label in zip(keys, labels, strict=True)
        }

    def identify(self, headers: Mapping[str, str]) -> Identity:
        if not self._identities:
            return Identity()
        scheme, _, bearer = headers.get("Authorization", "").partition(" ")
        tokens = bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
        for token in filter(str.isascii, tokens):
            for key, identity in self._identities.items():
                if hmac.compare_digest(key, token.strip()):
                    return identity
        message = "send a valid key as 'Authorization: Bearer KEY', or as 'x-api-key: KEY'"
        raise ApiError(401, message, code="invalid_api_key")
