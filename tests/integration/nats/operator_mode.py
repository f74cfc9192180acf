"""Keys and JWTs for a server in operator mode, generated without `nsc`."""

import base64
import json
import os
import time

import nkeys

UNLIMITED = dict.fromkeys(["subs", "data", "payload"], -1)


class Key:
    def __init__(self, prefix=nkeys.PREFIX_BYTE_USER):
        self.seed = nkeys.encode_seed(os.urandom(32), prefix).decode()
        self._pair = nkeys.from_seed(self.seed.encode())
        self.public = self._pair.public_key.decode()

    def sign(self, text):
        return _encode_base64(self._pair.sign(text.encode()))

    def issue_jwt(self, subject, kind, **claims):
        """Return a JWT for the key `subject`, signed by this key."""
        header = {"typ": "JWT", "alg": "ed25519-nkey"}
        body = {"iat": int(time.time()), "iss": self.public, "sub": subject.public, "name": kind}
        body["nats"] = {"type": kind, "version": 2, **claims}
        signed = ".".join(_encode_base64(json.dumps(part).encode()) for part in (header, body))
        return f"{signed}.{self.sign(signed)}"


class Operator:
    """An operator with one JetStream account and one user in it. `tiers` has limits by replica count."""

    def __init__(self, tiers=None):
        operator = Key(nkeys.PREFIX_BYTE_OPERATOR)
        system, account = Key(nkeys.PREFIX_BYTE_ACCOUNT), Key(nkeys.PREFIX_BYTE_ACCOUNT)
        limits = UNLIMITED | {"conn": -1}
        jetstream_limits = dict.fromkeys(["mem_storage", "disk_storage", "streams", "consumer"], -1)
        limits |= {"tiered_limits": tiers} if tiers else jetstream_limits
        self.user = Key()
        self.user_jwt = account.issue_jwt(self.user, "user", **UNLIMITED)
        self.server_config = f"""
            operator: "{operator.issue_jwt(operator, "operator")}"
            system_account: {system.public}
            resolver: MEMORY
            resolver_preload {{
                {system.public}: "{operator.issue_jwt(system, "account")}"
                {account.public}: "{operator.issue_jwt(account, "account", limits=limits)}"
            }}
        """

    @property
    def credentials_file(self):
        return (
            f"-----BEGIN NATS USER JWT-----\n{self.user_jwt}\n------END NATS USER JWT------\n\n"
            f"-----BEGIN USER NKEY SEED-----\n{self.user.seed}\n------END USER NKEY SEED------\n"
        )

    def build_login(self, server_info):
        return {"jwt": self.user_jwt, "sig": self.user.sign(server_info["nonce"])}


def _encode_base64(data):
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()
