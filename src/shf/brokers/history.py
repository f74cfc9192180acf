"""The part of the broker contract that stores the attempt history."""

from collections.abc import AsyncGenerator, Sequence
from typing import Protocol


class HistoryStore(Protocol):
    """A log of opaque blocks, each in a bucket, which drops its oldest at the limits of `history`.

    A bucket is KIND.NAME. Its methods raise BrokerError. A store that was never written is empty.
    """

    async def append(self, blocks: Sequence[tuple[str, bytes]]) -> None:
        """Store each pair of a bucket and a block. After an error, some may have been stored."""

    def read_bucket(self, bucket: str) -> AsyncGenerator[list[bytes]]:
        """Yield pages of the bucket's blocks, oldest first, without reading those of other buckets."""

    def scan(self, kind: str, since: int) -> AsyncGenerator[list[bytes]]:
        """Yield pages of the blocks of `kind` that were stored from the Unix nanoseconds `since` on."""
