"""What the commands that read from a running service share."""

import argparse

from compaction import Client, InvalidRequestError, UnavailableError

# Long enough for a restart, so that one does not waste a long export.
_RETRY_SECONDS = 60


def connect(address: str) -> Client:
    """Fails at once if no service answers. One that goes away later is waited for."""
    try:
        with Client(address, retry_seconds=0) as probe:
            next(probe.list_rollouts(), None)
    except UnavailableError as error:
        raise UnavailableError(
            f"No service answers at {address}. Start `compaction serve`, or give --address. If it "
            f"uses TLS, set COMPACTION_TLS to 1 or to the certificate to trust. ({error})"
        ) from None
    return Client(address, retry_seconds=_RETRY_SECONDS)


def named_rollouts(arguments: argparse.Namespace) -> list[str]:
    if arguments.rollout_ids and arguments.run is not None:
        raise InvalidRequestError("Give rollouts or --run, not both.")
    return list(dict.fromkeys(arguments.rollout_ids))
