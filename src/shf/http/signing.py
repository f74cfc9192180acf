"""Standard Webhooks signatures."""

import hmac
import time
from binascii import b2a_base64
from collections.abc import Awaitable, Sequence

from pydantic import SecretStr

from shf.config import decode_signing_key
from shf.core.models import DeliveryResult
from shf.http.headers import percent_encode_key
from shf.http.request import Request, SendRequest


def add_signature(send: SendRequest, secrets: Sequence[SecretStr]) -> SendRequest:
    """Wrap `send` to sign each request with all `secrets` at send time, so its timestamp is current."""
    # Copying an initialized HMAC is faster than creating one for each request.
    keyed_macs = [hmac.new(decode_signing_key(secret), digestmod="sha256") for secret in secrets]

    def send_signed(request: Request) -> Awaitable[DeliveryResult]:
        webhook_id, timestamp = percent_encode_key(request.message.idempotency_key), str(int(time.time()))
        signed_content = f"{webhook_id}.{timestamp}.".encode() + request.body
        signatures = []
        for keyed_mac in keyed_macs:
            mac = keyed_mac.copy()
            mac.update(signed_content)
            signatures.append("v1," + b2a_base64(mac.digest(), newline=False).decode())
        request.headers += (
            ("Webhook-Id", webhook_id),
            ("Webhook-Timestamp", timestamp),
            ("Webhook-Signature", " ".join(signatures)),
        )
        return send(request)

    return send_signed
