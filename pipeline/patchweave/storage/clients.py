"""An obstore client for each kind of object store. Keys come from each process's own environment."""

import functools
import os
import re
from datetime import UTC, datetime, timedelta
from typing import Any

import botocore.session
from obstore.store import AzureStore, ObjectStore, S3Store
from pyarrow.fs import resolve_s3_region

from patchweave.errors import UsageError


@functools.cache
def client(scheme: str, bucket: str) -> ObjectStore:
    # Retries last long enough to outlive a restart of the store. obstore does not retry a refusal.
    retry_timeout = timedelta(seconds=float(os.environ.get("PATCHWEAVE_S3_RETRY_SECONDS", 90)))
    return _CLIENTS[scheme](
        bucket,
        retry_config={
            "retry_timeout": retry_timeout,
            "max_retries": 10_000,
            "backoff": {"max_backoff": timedelta(0, 5)},
        },
        # Plain HTTP is used only where the user's endpoint asks for it. Only silence times out, not a long transfer.
        client_options={"allow_http": True, "connect_timeout": "10s", "read_timeout": "60s", "timeout": "1day"},
    )


def _s3(bucket: str, **options: Any) -> ObjectStore:
    """botocore finds the keys, since obstore reads no profiles. Without any, requests are not signed."""
    session = botocore.session.Session()
    variable, profile = os.environ.get, session.get_scoped_config()
    if endpoint := variable("AWS_ENDPOINT_URL_S3") or variable("AWS_ENDPOINT_URL") or profile.get("endpoint_url"):
        options["endpoint"] = endpoint
    region = variable("AWS_REGION") or session.get_config_variable("region")
    options["region"] = region or ("us-east-1" if endpoint else resolve_s3_region(bucket))
    if (credentials := session.get_credentials()) is None:
        return S3Store(bucket, skip_signature=True, **options)

    def current_keys() -> Any:
        keys = credentials.get_frozen_credentials()  # botocore renews them when ten minutes or more are left
        expiry = datetime.now(UTC) + timedelta(minutes=9)
        return {
            "access_key_id": keys.access_key,
            "secret_access_key": keys.secret_key,
            "token": keys.token,
            "expires_at": expiry,
        }

    return S3Store(bucket, credential_provider=current_keys, **options)


def _azure(bucket: str, **options: Any) -> ObjectStore:
    # Given no way to sign in, obstore would ask the metadata address until its retries ran out.
    if not any(
        re.match(r"AZURE_.*(KEY|SAS|TOKEN|CLIENT_ID|USE_AZURE_CLI|SKIP_SIGNATURE)", name) for name in os.environ
    ):
        raise UsageError(
            "an az:// address needs AZURE_STORAGE_ACCOUNT_NAME, and keys such as AZURE_STORAGE_ACCOUNT_KEY"
        )
    return AzureStore(bucket, **options)


_CLIENTS = {"s3": _s3, "az": _azure}
